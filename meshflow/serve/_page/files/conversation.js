// The turns so far. Each message names the server's thread, or else carries the history.

import { causeOf } from "./server.js";
import { Storage } from "./storage.js";
import { Turn } from "./turn.js";
import { size } from "./words.js";

/** The server has been restarted with another node, or now knows the caller as another user. */
export class NodeChanged extends Error {}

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

  get isBusy() {
    return this.#starting !== null || this.turns.some((turn) => turn.isActive);
  }

  /** Takes what is stored and new to this tab, and follows each run that has not ended. */
  async load() {
    for (const record of await this.#context.storage.load()) {
      const index = this.turns.findIndex((turn) => turn.record.runId === record.runId);
      if (index < 0) {
        this.turns.push(new Turn(record, this.#context));
      } else if (record.hasEnded && this.turns[index].lostTo) {
        this.turns[index] = new Turn(record, this.#context);
      }
    }
    this.isLoaded = true;
    for (const turn of this.turns) turn.follow();
    this.#context.onChange();
  }

  /** `message` has a `task` or `inputs`, and `files`. Throws a sentence if no run was started. */
  async send(message) {
    const { storage, onChange } = this.#context;
    this.#starting = new AbortController();
    onChange();
    try {
      const { response, ...started } = await this.#start(message, this.#starting.signal);
      const startedAt = Math.max(Date.now(), (this.turns.at(-1)?.record.startedAt ?? 0) + 1);
      const record = { ...message, ...started, startedAt, lastEventId: "", chunks: [] };
      const turn = new Turn(record, this.#context);
      this.turns.push(turn);
      storage.add(record).then(() => this.#tellOtherTabs("added"));
      turn.follow(record.isBackground ? null : response);
    } finally {
      this.#starting = null;
      onChange();
    }
  }

  async #start(message, signal) {
    const { server } = this.#context;
    const notStarted = (error) => {
      throw signal.aborted
        ? signal.reason
        : new Error(`The run was not started: ${causeOf(error)}.`);
    };
    // The server may have been restarted with other flags, as the page itself may have advised.
    const node = await server.describeNode(signal).catch(notStarted);
    if (node.conversation !== this.node.conversation) {
      throw new NodeChanged("The node or the user has changed. This is the new conversation.");
    }
    Object.assign(this.node, node);
    const thread = threadOf(this.turns, node);
    const { body, filesLeftOut } = requestFor(message, this.turns, node, thread);
    // To hang up may not stop a background run, so its id is waited for even after a Stop.
    const request = server.start(body, node.can_pause ? null : signal);
    const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
    const response = await Promise.race([request, stopped]).catch((error) => {
      request.then((late) => this.#abandon(runIdOf(late))).catch(() => {});
      notStarted(error);
    });
    const started = { runId: runIdOf(response), isBackground: node.can_pause, filesLeftOut };
    return { response, ...started, ...(thread && { thread }) };
  }

  stop() {
    this.#starting?.abort(new Error("The run was stopped before the server had answered."));
    for (const turn of this.turns.filter((each) => each.isActive)) turn.stop();
  }

  /** A background run that could not be stopped is kept in sight, unless the reader insists. */
  async clear() {
    this.#starting?.abort(new Error());
    const going = this.turns.filter(({ record, work }) => record.isBackground && !work.hasEnded);
    const insists = going.every((turn) => turn.record.isStopAsked);
    const stopped = Promise.all(going.map((turn) => this.#abandon(turn.record.runId)));
    if (!insists && (await stopped).includes(false)) {
      for (const turn of going) turn.stop();
      return this.#onProblem("The run could not be stopped. Press New again to leave it behind.");
    }
    this.#forget();
    await this.#context.storage.clear();
    this.#tellOtherTabs("cleared");
  }

  /** Hangs up, which stops an attached run. */
  close() {
    this.#otherTabs?.close();
    this.#otherTabs = null;
    this.#starting?.abort(new Error());
    for (const turn of this.turns) turn.close();
  }

  #tellOtherTabs(news) {
    this.#otherTabs?.postMessage(news);
  }

  #forget() {
    for (const turn of this.turns.splice(0)) turn.close();
    this.#context.onChange();
  }

  /** Returns whether the run is known to stop. */
  async #abandon(runId) {
    try {
      await this.#context.server.stop(runId);
    } catch (error) {
      if (error.status === 404) return true;
      this.#onProblem(`The run ${runId} may go on: ${causeOf(error)}.`);
      return false;
    }
    return true;
  }
}

const runIdOf = (response) => response.headers.get("X-Run-Id");

/** A Crew without `{task}` takes no message, so each of its runs is a job of its own. */
export const converses = (node) => node.inputs?.includes("task") ?? true;

/** The server refuses half a surrogate pair, which a model may have written. */
const wellFormed = (_key, value) => (typeof value === "string" ? value.toWellFormed() : value);

function threadOf(turns, node) {
  if (!(node.enabled.includes("threads") && converses(node))) return undefined;
  return turns.at(-1)?.record.thread ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** Earlier files go again while they fit, and the model is told of those that do not. */
function requestFor({ task, inputs, files }, turns, node, thread) {
  const history = converses(node) && !thread ? turns.flatMap(messagesWithFiles) : [];
  const request = { task, inputs, files, history, thread, background: node.can_pause };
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
  return { body: JSON.stringify(request, wellFormed), filesLeftOut };
}

/** The server sends only summaries of files. In the first message, ours follow its own. */
function messagesWithFiles(turn) {
  const messages = structuredClone(turn.messages);
  const ours = turn.record.files;
  const summaries = ours.length ? (messages[0]?.files?.slice(-ours.length) ?? []) : [];
  for (const [index, summary] of summaries.entries()) summary.data = ours[index].data;
  return messages;
}
