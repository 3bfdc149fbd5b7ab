// The messages that are sent to a run at work, and whether its agents have read them.

import { causeOf, sleep, wasRefused } from "./server.js";
import { newId } from "./storage.js";

const RETRY_MS = [250, 1000];

export class Steering {
  #turn;
  #server;
  /** The server may have this message, so the same text goes under the same key again. */
  #unconfirmed = null;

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

  /** The turn's message, with those that its run has read added to it. */
  get amended() {
    const { task, inputs, files } = this.#turn.record;
    const more = this.all.filter(({ state }) => state === "read");
    const extended = (text) =>
      [text, ...more.map((each) => each.text)].filter(Boolean).join("\n\n");
    const all = [...files, ...more.flatMap((each) => each.files).filter((file) => file.data)];
    if (!inputs) return { task: extended(task), files: all };
    return {
      inputs: "task" in inputs ? { ...inputs, task: extended(inputs.task) } : inputs,
      files: all,
    };
  }

  /** Returns `false` if the run takes no more messages. Throws a sentence if it may have one. */
  async send(text, files) {
    const { record } = this.#turn;
    const isRepeat = this.#unconfirmed?.text === text;
    const message = { key: isRepeat ? this.#unconfirmed.key : newId(), text, files };
    try {
      if (!(await this.#deliver(message, isRepeat))) return false;
    } catch (error) {
      const outcome = this.#unconfirmed ? "may not have arrived" : "was not sent";
      throw new Error(`The message ${outcome}: ${causeOf(error)}.`);
    }
    this.#unconfirmed = null;
    record.sent = [...(record.sent ?? []), message];
    this.#turn.save();
    this.#turn.poll();
    return true;
  }

  async #deliver(message, isRepeat, failures = 0) {
    const { runId } = this.#turn.record;
    try {
      await this.#server.tell(runId, message);
      return true;
    } catch (error) {
      if (error.status === 404) return false;
      if (error.status === 409) return isRepeat && this.#hasArrived(message);
      if (wasRefused(error)) throw error;
      this.#unconfirmed = message;
      if (failures === RETRY_MS.length) throw error;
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
