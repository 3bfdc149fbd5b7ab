// The calls of a durable run that wait for a person. Only the server knows which they are:
// chunks cannot tell a call that waits from one that was approved, and is now at work.

const RETRY_MS = 1000;
const ANSWER_MS = 10_000;

export class PendingCalls {
  /** The calls whose answer came too late, and why. They have no form left in which to say so. */
  tooLate = new Map();
  #turn;
  #server;
  #onChange;
  #calls = new Map();
  #answered = new Set();
  #version = 0;

  constructor(turn, server, onChange) {
    this.#turn = turn;
    this.#server = server;
    this.#onChange = onChange;
  }

  /** A call stays the same object through a restart, so that its form keeps what was typed. */
  get all() {
    const hasResult = (id) => this.#turn.work.calls.get(id)?.hasResult;
    return [...this.#calls.values()].filter(({ id }) => !(this.#answered.has(id) || hasResult(id)));
  }

  /** `pending` is the server's list. It outdates any that is still on its way. */
  set(pending) {
    const known = ({ call_id: id }) => this.#calls.get(id) ?? this.#turn.work.calls.get(id);
    const calls = pending.map(known).filter(Boolean);
    this.#calls = new Map(calls.map((call) => [call.id, call]));
    this.#version++;
  }

  async refresh() {
    const version = ++this.#version;
    const pending = await this.#server.pending(this.#turn.record.runId).catch(() => null);
    if (version !== this.#version) return;
    if (pending) {
      this.set(pending);
      this.#onChange();
    } else {
      setTimeout(
        () => version === this.#version && this.#turn.isActive && this.refresh(),
        RETRY_MS,
      );
    }
  }

  /** `json` is the verdict, or the answer to a question. Throws if the server did not take it. */
  async answer(call, json) {
    try {
      const signal = AbortSignal.timeout(ANSWER_MS);
      await this.#server.answer(this.#turn.record.runId, call.id, json, signal);
      this.#answered.add(call.id);
    } catch (error) {
      if (error.status === 409) this.tooLate.set(call, error.message);
      throw error;
    } finally {
      this.refresh();
      this.#onChange();
    }
  }
}
