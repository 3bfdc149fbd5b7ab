// Asks the server to stop runs until it has heard, whichever conversation is open by then.

export class Stops {
  #server;
  #storage;

  constructor(server, storage) {
    this.#server = server;
    this.#storage = storage;
  }

  async ask(runId) {
    this.#storage.addStop(runId);
    await this.#send(runId);
  }

  /** A stop that is still owed must not hit a retry of its run. */
  withdraw(runId) {
    return this.#storage.deleteStop(runId);
  }

  async poll() {
    for (const runId of (await this.#storage.stops()) ?? []) await this.#send(runId);
  }

  async #send(runId) {
    const isHeard = await this.#server.stop(runId).catch((error) => error.status === 404);
    if (isHeard) await this.withdraw(runId);
  }
}
