// What the browser keeps. Later releases must read the turns that this one writes.

const FORMAT = 1;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** Texts that last until the tab is closed, or not at all if storage is turned off. */
export const tabStorage = {
  get: (name) => attempt(() => sessionStorage.getItem(tabKey(name))) ?? "",
  set: (name, text) => attempt(() => sessionStorage.setItem(tabKey(name), text)),
};

const tabKey = (name) => `meshflow ${location.pathname} ${name}`;

function attempt(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

/** A conversation's turns, in IndexedDB. */
export class Storage {
  #conversation;
  #onFailure;
  #database = null;

  /** No method throws, since the page works without storage. `onFailure` is told instead. */
  constructor(conversation, onFailure) {
    this.#conversation = conversation;
    this.#onFailure = onFailure;
  }

  /** The oldest first. */
  async load() {
    return (await this.#with((turns) => result(turns.getAll(this.#everything)))) ?? [];
  }

  add(record) {
    return this.#with((turns) => turns.put(record, this.#keyOf(record)));
  }

  /** Another tab may have cleared the turn, or have seen its end. Neither is undone. */
  update(record) {
    return this.#with(async (turns) => {
      const key = this.#keyOf(record);
      const stored = await result(turns.get(key));
      if (stored && (record.hasEnded || !stored.hasEnded)) turns.put(record, key);
    });
  }

  clear() {
    return this.#with((turns) => turns.delete(this.#everything));
  }

  #keyOf(record) {
    return [this.#conversation, record.startedAt, record.runId];
  }

  get #everything() {
    return IDBKeyRange.bound([this.#conversation], [this.#conversation, Number.POSITIVE_INFINITY]);
  }

  async #with(work) {
    try {
      this.#database ??= open();
      const transaction = (await this.#database).transaction("turns", "readwrite");
      const committed = new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
      });
      const [value] = await Promise.all([work(transaction.objectStore("turns")), committed]);
      return value;
    } catch (error) {
      this.#onFailure(error);
      return null;
    }
  }
}

function open() {
  const request = indexedDB.open("meshflow", FORMAT);
  request.onupgradeneeded = () => request.result.createObjectStore("turns");
  return result(request);
}
