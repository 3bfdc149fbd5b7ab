// The messages that are sent to a run at work, and whether its agents have read them.

import { causeOf, sleep, wasRefused } from "./server.js";
import { newId, tabStorage } from "./storage.js";

const RETRY_MS = [250, 1000];

export class Steering {
  #turn;
  #server;

  constructor(turn, server) {
    this.#turn = turn;
    this.#server = server;
  }

  /**
   * Each has its `text`, its `files` and a `state`: read, unread or refused. One that was read has
   * its `readers`, and one from this browser the `key` under which it was sent.
   */
  get all() {
    const { work, record, summary } = this.#turn;
    const { unread = summary?.unread ?? [], messages = [] } = work.done?.metadata ?? {};
    const known = [...work.messages.values()].map((each) => ({ ...each, state: "read" }));
    // A summary may be older than the chunks.
    const read = new Set(work.done ? [] : known.map((each) => each.text));
    for (const { content: text, files = [] } of unread) {
      if (!read.has(text)) known.push({ text, files, state: "unread" });
    }
    for (const own of record.sent ?? []) {
      const same = known.find((each) => each.text === own.text && !each.key);
      // A quiet agent reads without a chunk.
      const isKept = messages.some(({ role, content }) => role === "user" && content === own.text);
      const outcome = isKept ? "read" : "refused";
      if (same) Object.assign(same, own);
      else known.push({ ...own, state: work.hasEnded ? outcome : "unread" });
    }
    return known;
  }

  /** Whether `text` was sent to the run, perhaps before a reload, and the reply never came. */
  mayHave(text) {
    return this.#unconfirmed !== null && this.#unconfirmed.text === text;
  }

  /** Returns `false` if the run takes no more messages. Throws a sentence if it may have one. */
  async send(text, files, onTaken) {
    const { record } = this.#turn;
    const isRepeat = this.mayHave(text);
    const key = isRepeat ? this.#unconfirmed.key : newId();
    this.#unconfirmed = { key, text };
    const isTaken = await this.#deliver({ key, text, files }, isRepeat).catch((error) => {
      const outcome = wasRefused(error) ? "was refused" : "may not have arrived";
      throw new Error(`The message ${outcome}: ${causeOf(error)}.`);
    });
    this.#unconfirmed = null;
    if (!isTaken) return false;
    onTaken();
    record.sent = [...(record.sent ?? []), { key, text, files, sentAt: Date.now() }];
    this.#turn.save();
    return true;
  }

  get #unconfirmed() {
    return JSON.parse(tabStorage.get(`message ${this.#turn.record.runId}`) || "null");
  }

  set #unconfirmed(message) {
    tabStorage.set(`message ${this.#turn.record.runId}`, message && JSON.stringify(message));
  }

  async #deliver(message, isRepeat, failures = 0) {
    const { runId } = this.#turn.record;
    try {
      await this.#server.tell(runId, message);
      return true;
    } catch (error) {
      if (error.status === 404) return false;
      if (error.status === 409) return isRepeat && this.#hasArrived(message);
      if (wasRefused(error) || failures === RETRY_MS.length) throw error;
    }
    await sleep(RETRY_MS[failures]);
    return this.#deliver(message, true, failures + 1);
  }

  /** The run has ended since an earlier try. */
  async #hasArrived({ text }) {
    const { messages, unread = [] } = await this.#server.run(this.#turn.record.runId);
    return [...messages.slice(1), ...unread].some(
      ({ role, content }) => role === "user" && content === text,
    );
  }
}
