// A conversation's turns, in the browser's IndexedDB. Later releases must read what this writes.

const FORMAT = 1;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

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

  /** Does not bring back a turn that another tab has cleared. */
  update(record) {
    return this.#with(async (turns) => {
      const key = this.#keyOf(record);
      if (await result(turns.count(key))) turns.put(record, key);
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
