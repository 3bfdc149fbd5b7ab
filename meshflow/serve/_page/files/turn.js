// One message and its run: following that run, and stopping it.

import { ChunkLog, Inheritance } from "./chunk_log.js";
import { PendingCalls } from "./pending_calls.js";
import { Refusal, readEvents, STOP_MS } from "./server.js";
import { shortfall } from "./words.js";
import { statusAfter, Work } from "./work.js";

const NOTE_CHARACTERS = 400;
const SAVE_MS = 1000;
const RECONNECT_MS = [250, 500, 1000, 2000];
const SLOWEST_RECONNECT_MS = 5000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Turn {
  /** The error on which the page gave up following a run that had not ended. */
  lostTo = null;
  #context;
  #log = new ChunkLog();
  #inheritance = null;
  #connection = null;
  #isReconnecting = false;
  #isClosed = false;
  #isStopOverdue = false;
  #saveTimer = null;

  /**
   * `record` is what is stored: the message, `runId`, and the `chunks` up to `lastEventId`.
   * `context` has the `server`, the served `node`, the `storage` and `onChange`.
   */
  constructor(record, context) {
    this.record = record;
    this.#context = context;
    this.work = new Work(context.node.kind);
    this.pendingCalls = new PendingCalls(this, context.server, () => this.#changed());
    for (const chunk of record.chunks) this.#add(chunk);
    record.chunks = this.#log.chunks;
  }

  /** Whether the next message must wait for it. */
  get isActive() {
    return !(this.work.hasEnded || this.lostTo || this.#isStopOverdue || this.#isClosed);
  }

  get isForgotten() {
    return this.lostTo?.status === 404;
  }

  get status() {
    if (this.work.hasEnded) return finalStatus(this.work);
    // An attached run has stopped for certain, since its connection has closed.
    if (this.isForgotten) return this.record.isBackground ? "forgotten" : "cancelled";
    if (this.#isStopOverdue) return "unconfirmed";
    if (this.lostTo) return "lost";
    if (this.record.isStopAsked) return "stopping";
    if (this.#isReconnecting) return "reconnecting";
    return this.waiting.length ? "waiting" : "running";
  }

  /** The calls that can be answered. */
  get waiting() {
    return this.isActive && !this.record.isStopAsked ? this.pendingCalls.all : [];
  }

  /**
   * What it adds to the history. A failed turn might fail every later one, so it adds only what
   * keeps its tool calls from being made again.
   */
  get messages() {
    const { status, messages, transcript = messages } = this.work.done?.metadata ?? {};
    const isBlocked = this.work.errors.some((error) => error.metadata.is_task);
    const hasReply = transcript?.some((message) => message.role === "assistant");
    if (hasReply && status !== "failed" && !isBlocked) return transcript;
    const calls = [...this.work.calls.values()].filter((call) => !call.isSearch);
    if (!calls.length) return [];
    if (hasReply)
      return transcript.filter((each) => !isBlocked || each.role !== "user").map(harmless);
    const task = isBlocked ? [] : [{ role: "user", content: this.record.task ?? "" }];
    return [...task, ...calls.map(noteOf)];
  }

  /** Whether it has ended without an answer, or a part of one that the reader chose to stop. */
  get needsAnotherTry() {
    const { status, messages = [] } = this.work.done?.metadata ?? {};
    if (!this.work.hasEnded) return this.isForgotten;
    if (status === "cancelled") return !messages.at(-1)?.interrupted;
    return status === "failed" || !this.messages.length;
  }

  /** Reads the run to its end, from `firstResponse` if the run is attached to one. */
  async follow(firstResponse = null) {
    if (this.#connection) {
      if (this.record.isStopAsked) this.#sendStop(); // there may be a new token
      return;
    }
    this.lostTo = null;
    let response = firstResponse;
    let failures = 0;
    while (!(this.work.hasEnded || this.lostTo || this.#isClosed)) {
      const before = this.record.lastEventId;
      const error = await this.#read(response).catch((caught) => caught);
      response = null;
      if (this.record.lastEventId !== before) failures = 0;
      if (error) await this.#recoverFrom(error, failures++);
    }
    this.#connection = null;
    this.#changed();
    await this.#renderAnswer();
  }

  /** The connection stays open for the closing chunks, which have the usage. */
  stop() {
    if (this.work.hasEnded || this.record.isStopAsked) return;
    this.record.isStopAsked = true;
    this.#save();
    this.#sendStop();
  }

  /** The page is leaving, or has dropped this turn. */
  close() {
    this.#isClosed = true;
    this.#connection?.abort();
  }

  /** Returns once it has read a `done`. */
  async #read(firstResponse) {
    const { runId, lastEventId, isStopAsked, isBackground } = this.record;
    this.#connection = new AbortController();
    const { signal } = this.#connection;
    this.#changed();
    if (isStopAsked) this.#sendStop();
    const response =
      firstResponse ?? (await this.#context.server.events(runId, lastEventId, signal));
    if (response.status === 204) throw new Refusal(204, "the run has no more events");
    this.#isReconnecting = false;
    this.#changed();
    if (lastEventId && isBackground) this.pendingCalls.refresh();
    let last = null;
    for await (const events of readEvents(response, signal)) {
      this.#take(events);
      last = events.at(-1).chunk;
      if (this.work.hasEnded) break;
    }
    if (last?.kind !== "done") throw new Error("the response ended early");
  }

  /** A background run may outlive its server, and so is waited for without end. */
  async #recoverFrom(error, failures) {
    const isFinal = error instanceof Refusal && error.status < 500 && error.status !== 429;
    const isOutOfTries = failures >= RECONNECT_MS.length && !this.record.isBackground;
    this.#isReconnecting = !(isFinal || isOutOfTries);
    if (this.#isReconnecting) {
      this.#changed();
      await sleep(RECONNECT_MS[failures] ?? SLOWEST_RECONNECT_MS);
    } else {
      this.lostTo = error;
    }
  }

  #take(events) {
    let mayWait = false;
    for (const { id, chunk } of events) {
      if (chunk.kind === "restart") {
        this.#restart();
        mayWait = true;
        continue;
      }
      for (const each of this.#inheritance?.restore(chunk, this.work) ?? [chunk]) this.#add(each);
      mayWait ||= chunk.kind === "tool_call" && this.work.calls.get(chunk.metadata.call_id).mayWait;
      this.record.lastEventId = id ?? this.record.lastEventId;
    }
    if (this.work.done) {
      this.#save();
    } else {
      if (mayWait && this.record.isBackground) this.pendingCalls.refresh();
      this.#saveTimer ??= setTimeout(() => this.#save(), SAVE_MS);
      this.#changed();
    }
  }

  #add(chunk) {
    this.#log.add(chunk);
    this.work.add(chunk);
    if (chunk.kind === "done") this.pendingCalls.set(chunk.metadata.pending ?? []);
  }

  #restart() {
    if (this.#log.chunks.length) this.#inheritance = new Inheritance(this.work);
    this.work = new Work(this.#context.node.kind);
    this.#log = new ChunkLog();
    this.record.chunks = this.#log.chunks;
  }

  /** If this fails, the answer stays plain text until the next reload. */
  async #renderAnswer() {
    const { record, work } = this;
    if (this.#isClosed || !work.done?.content || record.markdown !== undefined) return;
    if (work.done.metadata.value_json) return;
    try {
      record.markdown = await this.#context.server.markdown(record.runId);
    } catch (error) {
      if (error.status !== 404) return;
      record.markdown = null;
    }
    this.#save();
  }

  /** If the run does not end, this hangs up. That stops an attached run, and leads to a new try. */
  #sendStop() {
    const connection = this.#connection;
    this.#context.server.stop(this.record.runId).catch(() => {});
    setTimeout(() => {
      this.#isStopOverdue = !this.work.hasEnded;
      connection?.abort();
      this.#changed();
    }, STOP_MS);
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    this.record.hasEnded = this.work.hasEnded;
    this.#context.storage.update(this.record);
    this.#changed();
  }

  #changed() {
    this.#context.onChange(this);
  }
}

function finalStatus({ done, agents }) {
  const { status, finish_reason: finishReason } = done.metadata;
  if (status !== "completed") return status;
  const isCut = (agent) => shortfall(agent.finishReason);
  const ofAnswer = statusAfter(finishReason);
  return ofAnswer === "completed" && [...agents.values()].some(isCut) ? "warnings" : ofAnswer;
}

/** Files and long results are what a provider is likeliest to have refused. */
function harmless({ files, ...message }) {
  const content =
    message.role === "tool" ? message.content.slice(0, NOTE_CHARACTERS) : message.content;
  return { ...message, content };
}

/** For a turn whose ending has no messages, since its server has gone. */
function noteOf({ caller, name: tool, arguments: args, hasResult, result }) {
  const outcome = hasResult
    ? `gave: ${JSON.stringify(result.slice(0, NOTE_CHARACTERS))}`
    : "has no known result; it may have had some effect";
  const content = `[A note of a tool call]\n${caller} called ${tool} with ${args}\n${tool} ${outcome}`;
  return { role: "assistant", content, sender: caller };
}
