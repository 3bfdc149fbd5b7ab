// One message and its run: starting that run, following it, and stopping it.

import { ChunkLog, Inheritance } from "./chunk_log.js";
import { readEvents } from "./events.js";
import { PendingCalls } from "./pending_calls.js";
import { doneOf, fetchWork } from "./saved_turn.js";
import { Refusal, STOP_MS, sleep, wasRefused } from "./server.js";
import { NotStarted, startRun } from "./starting.js";
import { Steering } from "./steering.js";
import { Work } from "./work.js";

const SAVE_MS = 1000;
const RECONNECT_MS = [250, 500, 1000, 2000];
const SLOWEST_RECONNECT_MS = 5000;

const isFinal = (error) => wasRefused(error) && error.status !== 429;

export class Turn {
  /** The error on which the page gave up following a run that had not ended. */
  lostTo = null;
  /** It waits for an earlier turn, so the page neither starts nor follows it yet. */
  isHeld = false;
  /** What the thread last said of it, if it is in one. */
  summary = null;
  /** The page has only its summary, and so lacks its work. */
  isSummary = false;
  #context;
  #log = new ChunkLog();
  #inheritance = null;
  #connection = null;
  #details = null;
  #isReconnecting = false;
  #mayHaveResumed = false;
  #isClosed = false;
  #isStopOverdue = false;
  #saveTimer = null;

  /**
   * `record` is what is stored: the message, its `key`, the `runId`, and the `chunks` up to
   * `lastEventId`. `context` has the `server` and the served `node`; `requestFor`, `save` and `stop`;
   * and `onChange`, `onNotStarted` and `onStage`, which hears when a run begins, pauses or ends.
   */
  constructor(record, context) {
    this.record = record;
    this.#context = context;
    this.work = new Work(context.node.kind);
    this.pendingCalls = new PendingCalls(this, context.server);
    this.steering = new Steering(this, context.server);
    for (const chunk of record.chunks) this.#add(chunk);
    record.chunks = this.#log.chunks;
  }

  /** Whether it has yet to end, as far as the page can follow it. */
  get isActive() {
    return !(this.work.hasEnded || this.lostTo || this.#isStopOverdue || this.#isClosed);
  }

  get isAtWork() {
    return this.isActive && !this.work.isPaused;
  }

  get isUnsent() {
    return !this.record.runId && this.record.sentAt === undefined;
  }

  get isForgotten() {
    return this.lostTo?.status === 404;
  }

  get status() {
    if (this.work.hasEnded) return this.work.finalStatus;
    // An attached run has stopped for certain, since its connection has closed.
    if (this.isForgotten) return this.record.isBackground ? "forgotten" : "cancelled";
    if (this.#isStopOverdue) return "unconfirmed";
    if (this.lostTo) return "lost";
    if (this.record.isStopAsked) return "stopping";
    if (this.#isReconnecting) return "reconnecting";
    if (this.isHeld) return "queued";
    if (!this.record.runId) return "starting";
    if (this.waiting.some((call) => call.may_answer)) return "waiting";
    return this.waiting.length ? "undecided" : "running";
  }

  /** The calls that wait for a person. */
  get waiting() {
    return this.isActive && !this.record.isStopAsked ? this.pendingCalls.all : [];
  }

  /** Whether it has ended without an answer. */
  get needsAnotherTry() {
    return this.isForgotten || ["failed", "cancelled"].includes(this.work.done?.metadata.status);
  }

  /** Shows an ended turn of a thread as its `summary` has it, until `loadDetails`. */
  showSummary() {
    this.work.add(doneOf(this.summary));
    this.isSummary = true;
  }

  /** Starts the run if need be, and reads it until it pauses or ends. */
  async follow() {
    if (this.#connection || !this.#needsReading) return;
    let failures = 0;
    while (this.#needsReading) {
      const before = this.record.lastEventId;
      const error = await this.#read().catch((caught) => caught);
      if (error instanceof NotStarted) return this.#context.onNotStarted(this, error);
      if (this.record.lastEventId !== before) failures = 0;
      if (error && !this.#isClosed) await this.#recoverFrom(error, failures++);
    }
    this.#connection = null;
    if (this.#isClosed) return;
    this.#context.onStage(this);
    if (!this.lostTo) await Promise.all([this.poll(), this.loadDetails()]);
  }

  /** Goes on after the page has given up. There may be a new token, so a stop is sent again. */
  reconnect() {
    if (this.#connection && this.record.isStopAsked) this.#sendStop();
    this.lostTo = null;
    this.follow();
    this.poll();
  }

  /**
   * Asks which calls wait, or what became of an unconfirmed message. A paused run is only polled,
   * since a browser has six connections to a server for all its tabs, and a pause may last days.
   */
  async poll() {
    const { pendingCalls, record } = this;
    if (this.lostTo && !record.runId) {
      const lookUp = this.#context.server.runByKey(record.key);
      if (await lookUp.catch((error) => error.status === 404)) this.reconnect();
    }
    if (!(this.isActive && (this.work.isPaused || pendingCalls.mayHaveAny))) return;
    const error = await pendingCalls.refresh().catch((caught) => caught);
    if (this.work.isPaused && !this.#connection) {
      this.#isReconnecting = Boolean(error);
      // If the run has gone, its events say so too.
      this.#mayHaveResumed = error?.status === 404 || pendingCalls.haveChangedSincePause;
      this.follow();
    }
    this.#changed();
  }

  /** The connection stays open for the closing chunks, which have the usage. */
  stop() {
    if (this.work.hasEnded || this.record.isStopAsked) return;
    this.record.isStopAsked = true;
    this.isHeld = false;
    this.save();
    this.reconnect();
  }

  /** Follows the run again from its start, since the server has begun to retry it. */
  reopen() {
    const { record } = this;
    this.#restart();
    Object.assign(record, { lastEventId: "", isStopAsked: false, isBackground: true });
    Object.assign(record, { markdown: undefined, retries: (record.retries ?? 0) + 1 });
    this.isSummary = this.#isStopOverdue = false;
    this.save();
    this.#context.onStage(this);
  }

  /** Fetches what it lacks once it has ended: its answer's Markdown, and perhaps its work. */
  loadDetails() {
    this.#details ??= Promise.allSettled([this.#renderAnswer(), this.#loadWork()]).then(() => {
      this.#details = null;
    });
    return this.#details;
  }

  /** The page is leaving, or has dropped this turn. */
  close() {
    this.#isClosed = true;
    this.#connection?.abort();
  }

  save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    this.record.hasEnded = this.work.hasEnded;
    this.#context.save(this.record);
    this.#changed();
  }

  get #needsReading() {
    if (this.work.hasEnded || this.lostTo || this.#isClosed || this.isHeld) return false;
    return !this.work.isPaused || this.#mayHaveResumed || Boolean(this.record.isStopAsked);
  }

  /** Returns once it has read a `done`, or has started a run that must wait. */
  async #read() {
    const { record } = this;
    this.#connection = new AbortController();
    const { signal } = this.#connection;
    this.#changed();
    let response = record.runId ? null : await this.#start(signal);
    if (this.isHeld) return;
    if (record.isStopAsked) this.#sendStop();
    response ??= await this.#context.server.events(record.runId, record.lastEventId, signal);
    if (response.status === 204) throw new Refusal(204, "the run has no more events");
    this.#isReconnecting = false;
    this.#changed();
    if (record.lastEventId && record.isBackground) this.#expectCalls();
    let last = null;
    for await (const events of readEvents(response, signal)) {
      this.#take(events);
      last = events.at(-1).chunk;
      if (this.work.hasEnded) break;
    }
    if (last?.kind !== "done") throw new Error("the response ended early");
  }

  async #start(signal) {
    const { runId, response } = await startRun(this, this.#context, signal);
    this.record.runId = runId;
    this.#isReconnecting = false;
    this.save();
    this.#context.onStage(this);
    return response;
  }

  /** A background run may outlive its server, and so is waited for without end. */
  async #recoverFrom(error, failures) {
    const { runId, isBackground } = this.record;
    const isOutOfTries = failures >= RECONNECT_MS.length && !(runId && isBackground);
    this.#isReconnecting = !(isFinal(error) || isOutOfTries);
    if (this.#isReconnecting) {
      this.#changed();
      await sleep(RECONNECT_MS[failures] ?? SLOWEST_RECONNECT_MS);
    } else {
      this.lostTo = error;
      if (!runId) await this.#context.save(Object.assign(this.record, { isGivenUp: true }));
    }
  }

  #take(events) {
    let mayWait = false;
    this.isHeld = false;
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
      this.#mayHaveResumed = false;
      this.pendingCalls.outdate();
      this.save();
    } else {
      if (mayWait && this.record.isBackground) this.#expectCalls();
      this.#saveTimer ??= setTimeout(() => this.save(), SAVE_MS);
      this.#changed();
    }
  }

  #expectCalls() {
    this.pendingCalls.outdate();
    this.poll();
  }

  #add(chunk) {
    this.#log.add(chunk);
    this.work.add(chunk);
  }

  #restart() {
    if (this.work.agents.size) this.#inheritance = new Inheritance(this.work);
    this.work = new Work(this.#context.node.kind);
    this.#log = new ChunkLog();
    this.record.chunks = this.#log.chunks;
  }

  /** If this fails, the answer stays plain text until it next comes into view. */
  async #renderAnswer() {
    const { record, work } = this;
    const { content, metadata } = work.done ?? {};
    if (!content || metadata.value_json || record.markdown !== undefined) return;
    record.markdown = await this.#context.server.markdown(content).catch((error) => {
      if (error.status !== 413) throw error;
      return null;
    });
    this.save();
  }

  async #loadWork() {
    if (!this.isSummary) return;
    const work = await fetchWork(this.summary, this.#context);
    if (!this.isSummary) return; // it is being retried
    Object.assign(this, { work, isSummary: false });
    this.#changed();
  }

  /** If the run does not end, this hangs up. That stops an attached run, and leads to a new try. */
  #sendStop() {
    const connection = this.#connection;
    const { runId, retries } = this.record;
    if (runId) this.#context.stop(runId);
    setTimeout(() => {
      if (this.work.hasEnded || this.record.retries !== retries) return;
      this.#isStopOverdue = true;
      connection?.abort();
      this.#context.onStage(this);
    }, STOP_MS);
  }

  #changed() {
    this.#context.onChange(this);
  }
}
