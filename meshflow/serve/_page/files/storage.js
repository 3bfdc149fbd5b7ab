// What the browser keeps. Later releases must read all that this one writes.
//
// IndexedDB has one store, whose keys are of four kinds. A shelf is for one path, node and owner.
//
//   ["SHELF ADDRESS", startedAt, id]    a turn's record
//   ["list SHELF", ADDRESS]             a conversation's entry in the list
//   ["stop SHELF", runId]               a stop that the server has not confirmed
//   ["file", id]                        a file of a message that has not been sent

const FORMAT = 1;
const DRAFT_FILE_MS = 7 * 86_400_000;

/** The first release kept one conversation, under the shelf's name alone, and with no entry. */
export const FIRST_ADDRESS = "local/first";

/** Texts that last until the tab is closed, or not at all if storage is turned off. */
export const tabStorage = {
  get: (name) => attempt(() => sessionStorage.getItem(tabKey(name))) ?? "",
  set: (name, text) =>
    attempt(() =>
      text ? sessionStorage.setItem(tabKey(name), text) : sessionStorage.removeItem(tabKey(name)),
    ),
};

const tabKey = (name) => `meshflow ${location.pathname} ${name}`;

function attempt(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

/** Not `randomUUID`, which a page that is served over plain HTTP to another machine lacks. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

/** The records of the first release have no `key`. */
export const idOf = (record) => record.key ?? record.runId;

/** The files of drafts. A closed tab leaves its own behind, so old ones are deleted. */
export const draftFiles = {
  get: async (id) => (await quietly((store) => result(store.get(["file", id]))))?.file ?? null,
  put: (id, file) => quietly((store) => store.put({ file, savedAt: Date.now() }, ["file", id])),
  delete: (id) => quietly((store) => store.delete(["file", id])),
  deleteOld: () =>
    quietly(async (store) => {
      for (const key of await result(store.getAllKeys(under("file")))) {
        const { savedAt } = await result(store.get(key));
        if (Date.now() - savedAt > DRAFT_FILE_MS) store.delete(key);
      }
    }),
};

/** One shelf. No method throws, since the page works without storage. A read then gives `null`. */
export class Storage {
  hasFailed = false;
  #shelf;
  #onFailure;

  constructor(shelf, onFailure) {
    this.#shelf = shelf;
    this.#onFailure = onFailure;
  }

  /** The oldest first. */
  turns(address) {
    return this.#with((store) => result(store.getAll(under(this.#nameOf(address)))));
  }

  /** Another tab may have added the same turn. */
  addTurn(address, record) {
    return this.#with(async (store) => {
      const key = this.#keyOf(address, record);
      if (!(await result(store.count(key)))) store.put(record, key);
    });
  }

  /** Another tab may have deleted the turn, or have got further with it. Neither is undone. */
  updateTurn(address, record) {
    return this.#with(async (store) => {
      const key = this.#keyOf(address, record);
      const stored = await result(store.get(key));
      if (!stored) return;
      const isAhead = progressOf(record) >= progressOf(stored);
      store.put(isAhead ? merge({ ...record }, stored) : merge(stored, record), key);
    });
  }

  deleteTurn(address, record) {
    return this.#with((store) => store.delete(this.#keyOf(address, record)));
  }

  entries() {
    return this.#with((store) => result(store.getAll(under(this.#list))));
  }

  /** Without `creates`, this leaves out a conversation that another tab has deleted. */
  changeEntry(address, changes, { creates = false } = {}) {
    return this.#with(async (store) => {
      const stored = await result(store.get([this.#list, address]));
      if (stored || creates) store.put({ ...stored, ...changes, address }, [this.#list, address]);
    });
  }

  deleteEntry(address) {
    return this.#with((store) => store.delete([this.#list, address]));
  }

  delete(address) {
    return this.#with((store) => {
      store.delete(under(this.#nameOf(address)));
      store.delete([this.#list, address]);
    });
  }

  stops() {
    return this.#with((store) => result(store.getAll(under(this.#stops))));
  }

  addStop(runId) {
    return this.#with((store) => store.put(runId, [this.#stops, runId]));
  }

  deleteStop(runId) {
    return this.#with((store) => store.delete([this.#stops, runId]));
  }

  get #stops() {
    return `stop ${this.#shelf}`;
  }

  get #list() {
    return `list ${this.#shelf}`;
  }

  #nameOf(address) {
    return address === FIRST_ADDRESS ? this.#shelf : `${this.#shelf} ${address}`;
  }

  #keyOf(address, record) {
    return [this.#nameOf(address), record.startedAt, idOf(record)];
  }

  #with(work) {
    return transact(work).catch((error) => {
      this.hasFailed = true;
      this.#onFailure(error);
      return null;
    });
  }
}

/** It grows when a turn gets its run, ends, or is retried. */
export const progressOf = ({ runId, hasEnded, retries = 0 }) =>
  Number(Boolean(runId)) + Number(Boolean(hasEnded)) + 2 * retries;

/** Adds to `record` what the reader has done to the same turn in another tab, and returns it. */
export function merge(record, { sent = [], passedOn = [], isStopAsked, retries }) {
  const own = record.sent ?? [];
  const more = sent.filter(({ key }) => !own.some((each) => each.key === key));
  if (more.length) record.sent = [...own, ...more].sort((one, other) => one.sentAt - other.sentAt);
  if (passedOn.length) record.passedOn = [...new Set([...(record.passedOn ?? []), ...passedOn])];
  if (isStopAsked && retries === record.retries) record.isStopAsked = true;
  return record;
}

/** An array sorts after every number and string. */
const under = (name) => IDBKeyRange.bound([name], [name, []]);

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const quietly = (work) => transact(work).catch(() => null);

let database = null;

async function transact(work) {
  database ??= open();
  const transaction = (await database).transaction("turns", "readwrite");
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [value] = await Promise.all([work(transaction.objectStore("turns")), committed]);
  return value;
}

function open() {
  const request = indexedDB.open("meshflow", FORMAT);
  request.onupgradeneeded = () => request.result.createObjectStore("turns");
  return result(request);
}
