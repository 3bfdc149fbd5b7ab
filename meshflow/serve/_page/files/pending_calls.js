// The calls of a durable run that wait for a person. Only the server knows which they are:
// chunks cannot tell a call that waits from one that was approved, nor who may answer it.

export class PendingCalls {
  /** The tools whose answer came too late, and why. They have no form left in which to say so. */
  tooLate = [];
  #turn;
  #server;
  #calls = [];
  #isPaused = true;
  #isOutdated = false;
  #version = 0;

  constructor(turn, server) {
    this.#turn = turn;
    this.#server = server;
  }

  /** Each is as `pending` has it. */
  get all() {
    return this.#calls.filter(({ call_id: id }) => !this.#turn.work.calls.get(id)?.hasResult);
  }

  get mayHaveAny() {
    return this.#isOutdated || this.#calls.length > 0;
  }

  /** Whether the run has moved on from the `done` with which it paused. */
  get haveChangedSincePause() {
    const ids = (calls) => String(calls.map((call) => call.call_id).sort());
    if (this.#isOutdated) return false;
    return !this.#isPaused || ids(this.#calls) !== ids(this.#turn.work.done.metadata.pending ?? []);
  }

  /** The run has done something that any list which is still on its way may not know of. */
  outdate() {
    this.#isOutdated = true;
    this.#version++;
  }

  async refresh() {
    const version = ++this.#version;
    const { status, pending = [] } = await this.#server.run(this.#turn.record.runId);
    if (version !== this.#version) return;
    this.#calls = pending;
    this.#isPaused = status === "paused";
    this.#isOutdated = false;
  }

  /** `fields` are for `Server.answer`. Throws if the server did not take them. */
  async answer(call, fields) {
    try {
      await this.#server.answer(this.#turn.record.runId, call.call_id, fields);
      this.#calls = this.#calls.filter((each) => each.call_id !== call.call_id);
    } catch (error) {
      if (error.status === 409) this.tooLate.push([call.tool, error.message]);
      throw error;
    } finally {
      this.outdate();
      this.#turn.poll();
    }
  }
}
