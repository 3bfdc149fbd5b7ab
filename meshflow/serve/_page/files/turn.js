// One message and its run: following that run, stopping it and answering it.

import { ChunkLog, Inheritance } from "./chunk_log.js";
import { causeOf, Refusal, readEvents } from "./server.js";
import { statusAfter, Work } from "./work.js";

const PATIENCE_MS = 5000;
const SAVE_MS = 1000;
const RECONNECT_MS = [250, 500, 1000, 2000];

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Turn {
  /** Why the page has stopped following a run that has not ended, or "". */
  lostBecause = "";
  #context;
  #log = new ChunkLog();
  #inheritance = null;
  #connection = null;
  #isReconnecting = false;
  #isClosed = false;
  #isStopOverdue = false;
  #saveTimer = null;
  #pending = new Map();
  #pendingVersion = 0;
  #answered = new Set();

  /**
   * `record` is what is stored: the message, `runId`, and the `chunks` up to `lastEventId`.
   * `context` has the `server`, the served `node`, the `storage` and `onChange`.
   */
  constructor(record, context) {
    this.record = record;
    this.#context = context;
    this.work = new Work(context.node.kind);
    for (const chunk of record.chunks) this.#add(chunk);
    record.chunks = this.#log.chunks;
  }

  /** Whether the next message must wait for it. */
  get isActive() {
    return !(this.work.hasEnded || this.lostBecause || this.#isStopOverdue);
  }

  get status() {
    if (this.work.hasEnded) return this.#finalStatus;
    if (this.#isStopOverdue) return "unconfirmed";
    if (this.lostBecause) return "lost";
    if (this.record.isStopAsked) return "stopping";
    if (this.#isReconnecting) return "reconnecting";
    return this.pending.length ? "waiting" : "running";
  }

  get #finalStatus() {
    const { status, finish_reason: finishReason } = this.work.done.metadata;
    if (status !== "completed") return status;
    const ofAnswer = statusAfter(finishReason);
    const isCut = (agent) => ["length", "filtered", "early"].includes(agent.status);
    return ofAnswer === "completed" && [...this.work.agents.values()].some(isCut)
      ? "warnings"
      : ofAnswer;
  }

  /** The calls that wait for an answer. */
  get pending() {
    if (!this.isActive || this.record.isStopAsked) return [];
    const hasResult = (id) => ["completed", "failed"].includes(this.work.calls.get(id)?.status);
    return [...this.#pending.values()].filter(
      ({ id }) => !(this.#answered.has(id) || hasResult(id)),
    );
  }

  /** What it adds to the history. A failed turn adds nothing, lest it fail every later one. */
  get messages() {
    const { status, messages = [] } = this.work.done?.metadata ?? {};
    const isBlocked = this.work.errors.some((error) => error.metadata.is_task);
    const hasReply = messages.some((message) => message.role === "assistant");
    return status !== "failed" && hasReply && !isBlocked ? messages : [];
  }

  // Following

  /** Reads the run to its end, from `firstResponse` if the run is attached to one. */
  async follow(firstResponse = null) {
    if (this.#connection) return;
    this.lostBecause = "";
    let response = firstResponse;
    for (let failures = 0; !(this.work.hasEnded || this.lostBecause || this.#isClosed); ) {
      const before = this.record.lastEventId;
      const error = await this.#read(response).catch((caught) => caught);
      response = null;
      if (this.record.lastEventId !== before) failures = 0;
      if (error) await this.#recoverFrom(error, failures++);
    }
    this.#connection = null;
    this.#isReconnecting = false;
    this.#save();
    await this.#renderAnswer();
  }

  /** Returns once it has read a `done`. */
  async #read(firstResponse) {
    const { server } = this.#context;
    this.#connection = new AbortController();
    const { signal } = this.#connection;
    this.#changed();
    const { runId, lastEventId, isStopAsked } = this.record;
    if (isStopAsked) this.#sendStop();
    const response = firstResponse ?? (await server.events(runId, lastEventId, signal));
    if (response.status === 204) throw new Refusal(204, "the run has ended, but not in this tab");
    this.#isReconnecting = false;
    if (lastEventId) this.#refreshPending();
    this.#changed();
    let last = null;
    for await (const events of readEvents(response, signal)) {
      this.#take(events);
      last = events.at(-1).chunk;
      if (this.work.hasEnded) break;
    }
    if (last?.kind !== "done") throw new Error("the response ended early");
  }

  /** A durable run outlives its server, and so is waited for without end. */
  async #recoverFrom(error, failures) {
    const isFinal = error instanceof Refusal && error.status < 500 && error.status !== 429;
    if (isFinal || (failures >= RECONNECT_MS.length && !this.#context.node.is_durable)) {
      this.lostBecause = causeOf(error);
    } else {
      this.#isReconnecting = true;
      this.#changed();
      await sleep(RECONNECT_MS[failures] ?? PATIENCE_MS);
    }
  }

  #take(events) {
    let mayAsk = false;
    for (const { id, chunk } of events) {
      if (chunk.kind === "restart") this.#restart();
      else
        for (const each of this.#inheritance?.restore(chunk, this.work) ?? [chunk]) this.#add(each);
      const call = chunk.kind === "tool_call" && this.work.calls.get(chunk.metadata.call_id);
      mayAsk ||= chunk.kind === "restart" || (call && (call.needsApproval || call.isQuestion));
      this.record.lastEventId = id ?? this.record.lastEventId;
    }
    if (this.work.done) {
      this.#save();
    } else {
      if (mayAsk) this.#refreshPending();
      this.#saveTimer ??= setTimeout(() => this.#save(), SAVE_MS);
      this.#changed();
    }
  }

  #add(chunk) {
    this.#log.add(chunk);
    this.work.add(chunk);
    if (chunk.kind === "done") this.#setPending(chunk.metadata.pending ?? []);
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
      if (error.status === 404) record.markdown = null;
    }
    this.#save();
  }

  // Answering

  /** `json` is the verdict, or the answer to a question. Throws if the server did not take it. */
  async answer(call, json) {
    try {
      const signal = AbortSignal.timeout(2 * PATIENCE_MS);
      await this.#context.server.answer(this.record.runId, call.id, json, signal);
      this.#answered.add(call.id);
    } finally {
      this.#refreshPending();
      this.#changed();
    }
  }

  /** Chunks cannot tell a call that waits from one that was approved, and is now at work. */
  async #refreshPending() {
    if (!this.#context.node.is_durable) return;
    const version = ++this.#pendingVersion;
    const pending = await this.#context.server.pending(this.record.runId).catch(() => null);
    if (pending && version === this.#pendingVersion) this.#setPending(pending);
    this.#changed();
  }

  #setPending(pending) {
    const calls = pending.map(
      ({ call_id: id }) => this.#pending.get(id) ?? this.work.calls.get(id),
    );
    this.#pending = new Map(calls.filter(Boolean).map((call) => [call.id, call]));
    this.#pendingVersion++;
  }

  // Stopping

  /** The connection stays open for the closing chunks, which have the usage. */
  stop() {
    if (!this.isActive || this.record.isStopAsked) return;
    this.record.isStopAsked = true;
    this.#save();
    this.#sendStop();
  }

  /** It is sent again with each new connection, until the run has ended. */
  #sendStop() {
    this.#context.server.stop(this.record.runId).catch(() => {});
    setTimeout(() => {
      if (this.#isStopOverdue || this.work.hasEnded) return;
      this.#isStopOverdue = true;
      this.#connection?.abort(); // which stops an attached run too
      this.#changed();
    }, PATIENCE_MS);
  }

  /** The page is leaving, or has forgotten this turn. */
  close() {
    this.#isClosed = true;
    this.#connection?.abort();
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    this.#context.storage.update(this.record);
    this.#changed();
  }

  #changed() {
    this.#context.onChange(this);
  }
}
