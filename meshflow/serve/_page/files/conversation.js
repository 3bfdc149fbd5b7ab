// The turns of one conversation: adding, replacing and stopping them, and letting each go in turn.

import { converses } from "./history.js";
import { bodyOf, NotStarted, notStarted, retryRun } from "./starting.js";
import { idOf, newId } from "./storage.js";
import { Turn } from "./turn.js";

const RECHECK_MS = 2000;
const HAS_CHANGED = "The conversation has changed meanwhile, so nothing was sent.";

/**
 * A subclass has `load`, `holdsBack(earlier, turn)`, `fieldsFor(turn)`, `save(record)`,
 * `messageOf(turn)` and `hasPassedOn(turn, message)`.
 */
export class Conversation {
  turns = [];
  /** The page has begun it, so it is no fault that it has no turns. */
  isNew = false;
  isLoaded = false;
  isClosed = false;
  sendsHistory = false;
  #turnContext;
  #dropped = new Set();
  #checking = null;
  #checkedAt = 0;

  /** `workspace` has the `server`, `node`, `storage` and `catalog`, and hears of every change. */
  constructor(address, workspace) {
    this.address = address;
    this.workspace = workspace;
    this.node = workspace.node;
    this.#turnContext = {
      server: workspace.server,
      node: workspace.node,
      requestFor: (turn, signal) => this.#requestFor(turn, signal),
      save: (record) => this.save(record),
      onChange: (turn) => workspace.hooks.onChange(turn),
      onStage: (turn) => this.onStage(turn),
      stop: (runId) => workspace.stops.ask(runId),
      // Those behind it may make no sense without it.
      onNotStarted: (turn, error) =>
        this.takeBack(
          this.turns.filter((each) => each === turn || (each.isUnsent && each.isHeld)),
          error,
        ),
    };
  }

  get isSending() {
    return this.#checking !== null;
  }

  get isBusy() {
    return this.isSending || this.turns.some((turn) => turn.isActive);
  }

  /** Whether a run would stop, or a message stay unsent, if the page closed this conversation. */
  get needsPage() {
    const isTied = ({ record, isActive }) => !record.runId || (isActive && !record.isBackground);
    return this.isSending || this.turns.some(isTied);
  }

  /** The turn that the reader is likeliest to be watching. */
  get liveTurn() {
    return this.turns.findLast((turn) => !turn.isHeld) ?? null;
  }

  /** The turn that the next message would be sent to, or `null` if that would start its own. */
  get steered() {
    const last = this.turns.at(-1);
    if (!(last?.isActive && this.node.enabled.includes("messages") && converses(this.node)))
      return null;
    return last.record.runId && !last.record.isStopAsked && !last.isHeld ? last : null;
  }

  /** Why it can take no message now, or "". */
  get obstacle() {
    return "";
  }

  /**
   * `message` has a `task` or `inputs`, and `files`. This calls `onTaken` once a reload would no
   * longer lose it, or else throws a sentence.
   */
  send(message, onTaken) {
    return this.#onceChecked(async () => {
      const text = message.task ?? message.inputs.task;
      const doubtful = this.turns.slice(-5).find((turn) => turn.steering.mayHave(text));
      if (await (doubtful ?? this.steered)?.steering.send(text, message.files, onTaken)) {
        return this.onStage();
      }
      const wasQueued = this.turns.some((turn) => turn.isActive && !turn.record.isStopAsked);
      await this.add({ ...message, wasQueued }, onTaken);
    });
  }

  /**
   * Starts again from `turn`, with `message`. Those that it replaces go once its run has begun.
   * `last` is the last turn that the reader knew of.
   */
  replace(turn, message, last) {
    return this.#onceChecked(() => {
      const isAsSeen =
        this.turns.at(-1) === last && this.turns.indexOf(turn) >= this.firstReplaceable;
      if (!isAsSeen) throw new Error(HAS_CHANGED);
      return this.add({ ...message, replaces: turn.record.runId });
    });
  }

  /** The messages that were sent to a turn's run, less those that have become turns themselves. */
  sentTo(turn) {
    return turn.steering.all.filter(
      (each) => each.state !== "unread" || !this.hasPassedOn(turn, each),
    );
  }

  /** A turn's message with those added, or a new try would redo what they had corrected. */
  amended(turn) {
    const { task, inputs, files } = turn.record;
    const more = this.sentTo(turn).filter(({ state }) => state !== "refused");
    const text = [task ?? inputs.task, ...more.map((each) => each.text)]
      .filter(Boolean)
      .join("\n\n");
    const all = [...files, ...more.flatMap((each) => each.files)];
    if (!inputs) return { task: text, files: all };
    return { inputs: "task" in inputs ? { ...inputs, task: text } : inputs, files: all };
  }

  /** The position from which on no turn is still going. */
  get firstReplaceable() {
    return this.turns.findLastIndex((turn) => turn.isActive || !turn.record.runId) + 1;
  }

  canResume({ record, work }) {
    return this.node.enabled.includes("retry") && record.isBackground && work.hasEnded;
  }

  /** Has the server go on from the run's last saved step. Returns `false` if it cannot. */
  resume(turn) {
    return this.#onceChecked(async () => {
      if (!this.turns.includes(turn)) throw new Error(HAS_CHANGED);
      if (!this.canResume(turn)) return false;
      await this.workspace.stops.withdraw(turn.record.runId);
      if (!(await retryRun(this.workspace.server, turn.record.runId))) return false;
      if (turn.needsAnotherTry) turn.reopen();
      return true;
    });
  }

  /** By default this stops what is at work or queued, and the latest turn if that is paused. */
  stop(turns = null) {
    this.#checking?.abort();
    const latest = this.turns.findLast((turn) => turn.isActive && !turn.isHeld);
    const chosen = turns ?? this.turns.filter((turn) => turn.isAtWork || turn === latest);
    this.takeBack(chosen.filter((turn) => turn.isUnsent));
    // The last first, or each would begin when the one before it had stopped.
    for (const turn of chosen.filter((each) => !each.isUnsent).reverse()) turn.stop();
  }

  /** There may be a new token. */
  reconnect() {
    for (const turn of this.turns) turn.reconnect();
  }

  poll() {
    return Promise.all(this.turns.map((turn) => turn.poll()));
  }

  /** Hangs up, which stops an attached run. */
  close() {
    this.isClosed = true;
    this.#checking?.abort();
    for (const turn of this.turns) turn.close();
  }

  // For subclasses

  /** Learns what others have done to it, before something is sent. */
  async refresh() {}

  async add(fields, onTaken = () => {}) {
    const startedAt = Math.max(Date.now(), (this.turns.at(-1)?.record.startedAt ?? 0) + 1);
    const record = { key: newId(), startedAt, ...fields, lastEventId: "", chunks: [] };
    await this.workspace.storage.addTurn(this.address, record);
    onTaken();
    if (!this.find(record)) this.turns.push(this.newTurn(record));
    this.onStage(this.find(record));
  }

  newTurn(record) {
    return new Turn(record, this.#turnContext);
  }

  find(record) {
    return this.turns.find((turn) => idOf(turn.record) === idOf(record));
  }

  /** What was read from storage or the server may be older than that. */
  wasDropped(record) {
    return this.#dropped.has(idOf(record));
  }

  drop(turns) {
    const gone = new Set(turns);
    this.turns = this.turns.filter((turn) => !gone.has(turn));
    for (const turn of turns) {
      turn.close();
      this.#dropped.add(idOf(turn.record));
      if (!turn.summary) this.workspace.storage.deleteTurn(this.address, turn.record);
    }
  }

  /** Returns the messages of turns that have no run to the reader. `error` says why. */
  takeBack(turns, error = null) {
    const kept = turns.filter((turn) => this.turns.includes(turn));
    if (!kept.length) return;
    this.drop(kept);
    const messages = kept.map((turn) => turn.record).filter((record) => !record.replaces);
    this.workspace.hooks.onReturn(this, messages, error);
    this.onStage();
  }

  /** A turn has been added or dropped, or its run has begun, paused or ended. */
  onStage(turn = null) {
    if (this.isClosed) return;
    if (turn) this.workspace.hooks.onChange(turn);
    this.advance();
    this.workspace.noteChange(this);
  }

  advance() {
    for (const turn of this.turns.filter(({ record }) => record.replaces && record.runId)) {
      const first = this.turns.findIndex(({ record }) => record.runId === turn.record.replaces);
      if (first >= 0) this.drop(this.turns.slice(first, this.turns.indexOf(turn)));
    }
    if (this.turns.some((turn) => turn.lostTo && !turn.record.runId)) {
      this.takeBack(this.turns.filter((turn) => turn.isUnsent && turn.isHeld));
    }
    const active = this.turns.filter((turn) => turn.isActive);
    for (const [index, turn] of active.entries()) {
      turn.isHeld = active.slice(0, index).some((earlier) => this.holdsBack(earlier, turn));
      turn.follow();
    }
    this.workspace.hooks.onChange();
  }

  /** Until `send` begins, Stop leaves the message with the reader. */
  async #onceChecked(send) {
    this.#checking = new AbortController();
    this.workspace.hooks.onChange();
    try {
      if (!this.isLoaded) await this.load().catch((error) => Promise.reject(notStarted(error)));
      await this.#check(this.#checking.signal);
      await this.refresh().catch((error) => Promise.reject(notStarted(error)));
      if (this.#checking.signal.aborted || !(this.isNew || this.turns.length)) {
        throw new NotStarted(
          "The run was not started: it was stopped, or its conversation has gone.",
        );
      }
      return await send();
    } finally {
      this.#checking = null;
      this.workspace.hooks.onChange();
    }
  }

  /** The server may have been restarted with other flags, as the page itself may have advised. */
  async #check(signal) {
    await this.workspace.checkNode(signal);
    this.#checkedAt = performance.now();
    if (this.isClosed) throw new NotStarted("The conversation was closed before this was sent.");
    if (this.obstacle) throw new NotStarted(this.obstacle);
  }

  async #requestFor(turn, signal) {
    const { record } = turn;
    if (turn.isUnsent && performance.now() - this.#checkedAt > RECHECK_MS)
      await this.#check(signal);
    const { can_pause: background, max_body_bytes: limit } = this.node;
    const { task, inputs, files, key } = record;
    const request = { task, inputs, files, key, background, ...this.fieldsFor(turn) };
    return bodyOf(request, record, limit);
  }
}
