// The turns so far. The server keeps no conversation, so each message carries the history.

import { causeOf } from "./server.js";
import { Storage } from "./storage.js";
import { Turn } from "./turn.js";
import { size } from "./words.js";

export class Conversation {
  turns = [];
  isLoaded = false;
  #context;
  #onProblem;
  #otherTabs;
  #starting = null;

  /** `onChange` gets the turn that has changed, if it is one. `onProblem` gets a sentence. */
  constructor(server, node, { onChange, onProblem }) {
    const key = `${location.pathname} ${node.conversation}`;
    const storage = new Storage(key, (error) =>
      onProblem(`The browser cannot store this conversation, so a reload will lose it: ${error}`),
    );
    this.node = node;
    this.#context = { server, node, storage, onChange };
    this.#onProblem = onProblem;
    this.#otherTabs = new BroadcastChannel(`meshflow ${key}`);
    this.#otherTabs.onmessage = ({ data }) => (data === "cleared" ? this.#forget() : this.load());
  }

  get isStarting() {
    return this.#starting !== null;
  }

  get isBusy() {
    return this.isStarting || this.turns.some((turn) => turn.isActive);
  }

  /** Adds the stored turns that it lacks, and follows each run that has not ended. */
  async load() {
    for (const record of await this.#context.storage.load()) {
      const isKnown = this.turns.some((turn) => turn.record.runId === record.runId);
      if (!isKnown) this.turns.push(new Turn(record, this.#context));
    }
    this.isLoaded = true;
    for (const turn of this.turns) turn.follow();
    this.#context.onChange();
  }

  /** `message` has a `task` or `inputs`, and `files`. Throws a sentence if no run was started. */
  async send(message) {
    const { storage, onChange } = this.#context;
    const { body, filesLeftOut } = requestFor(message, this.turns, this.node);
    const response = await this.#start(body);
    const record = {
      ...message,
      filesLeftOut,
      runId: response.headers.get("X-Run-Id"),
      startedAt: Math.max(Date.now(), (this.turns.at(-1)?.record.startedAt ?? 0) + 1),
      lastEventId: "",
      chunks: [],
    };
    const turn = new Turn(record, this.#context);
    this.turns.push(turn);
    storage.add(record).then(() => this.#otherTabs.postMessage("added"));
    turn.follow(this.node.is_durable ? null : response);
    onChange();
  }

  async #start(body) {
    const { server, onChange } = this.#context;
    this.#starting = new AbortController();
    const { signal } = this.#starting;
    onChange();
    // To hang up would not stop a background run, so its id is waited for even after a Stop.
    const request = server.start(body, this.node.is_durable ? null : signal);
    const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
    try {
      return await Promise.race([request, stopped]);
    } catch (error) {
      if (!signal.aborted) throw new Error(`The run was not started: ${causeOf(error)}.`);
      request.then((response) => this.#abandon(response.headers.get("X-Run-Id"))).catch(() => {});
      throw new Error("The run was stopped before the server had answered.");
    } finally {
      this.#starting = null;
      onChange();
    }
  }

  stop() {
    this.#starting?.abort();
    for (const turn of this.turns) turn.stop();
  }

  async clear() {
    this.#starting?.abort();
    for (const { work, record } of this.turns) {
      if (!work.hasEnded && this.node.is_durable) this.#abandon(record.runId);
    }
    this.#forget();
    await this.#context.storage.clear();
    this.#otherTabs.postMessage("cleared");
  }

  /** Hangs up, which stops an attached run. */
  close() {
    this.#otherTabs.onmessage = null;
    if (!this.node.is_durable) this.#starting?.abort();
    for (const turn of this.turns) turn.close();
  }

  #forget() {
    for (const turn of this.turns.splice(0)) turn.close();
    this.#context.onChange();
  }

  #abandon(runId) {
    this.#context.server.stop(runId).catch((error) => {
      if (error.status !== 404) this.#onProblem(`The run ${runId} may go on: ${causeOf(error)}.`);
    });
  }
}

/** Earlier files go again while they fit, and the model is told of those that do not. */
function requestFor({ task, inputs, files }, turns, node) {
  const history = turns.flatMap(messagesWithFiles);
  const request = { task, inputs, files, history, background: node.is_durable };
  const filesLeftOut = [];
  let bytes = new Blob([JSON.stringify(request)]).size;
  for (const file of history.flatMap((message) => message.files ?? [])) {
    if (bytes <= node.max_body_bytes || file.data === undefined) continue;
    bytes -= file.data.length;
    file.data = undefined;
    filesLeftOut.push(file.name);
  }
  if (bytes > node.max_body_bytes) {
    const advice = history.length ? "Send less, or press New." : "Send less.";
    const limit = size(node.max_body_bytes);
    throw new Error(`This comes to ${size(bytes)}, and the server takes ${limit}. ${advice}`);
  }
  return { body: JSON.stringify(request), filesLeftOut };
}

/** The server sends only summaries of files. In the first message, ours follow its own. */
function messagesWithFiles(turn) {
  const messages = structuredClone(turn.messages);
  const ours = turn.record.files;
  const summaries = ours.length ? (messages[0]?.files?.slice(-ours.length) ?? []) : [];
  for (const [index, summary] of summaries.entries()) summary.data = ours[index].data;
  return messages;
}
