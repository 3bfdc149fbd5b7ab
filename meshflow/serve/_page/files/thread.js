// A conversation that the server keeps. The browser stores only the turns that have no run yet.

import { threadIn } from "./address.js";
import { Conversation } from "./conversation.js";
import { converses } from "./history.js";
import { hasEnded, recordOf } from "./saved_turn.js";

const LARGEST_PAGE = 1000;
const LATEST = 25;

const stampOf = (info) => (info ? `${info.updated} ${info.status}` : "");

export class Thread extends Conversation {
  #id = threadIn(this.address);
  #stamp = null;
  /** It grows with each change that this page makes, which outdates any answer on its way. */
  #version = 0;

  async load() {
    const records = (await this.workspace.storage.turns(this.address)) ?? [];
    if (!this.isNew || this.turns.length) await this.#sync(LARGEST_PAGE);
    if (this.isClosed) return;
    for (const record of records.filter((each) => !this.wasDropped(each) && !this.find(each))) {
      this.turns.push(this.newTurn(record));
    }
    this.isLoaded = true;
    this.advance();
    if (this.turns.length) await this.#enlist();
  }

  /** The list says whether anybody has changed the thread. */
  async poll() {
    const stamp = stampOf(this.workspace.catalog.get(this.address));
    if (!this.isLoaded) {
      await this.load();
    } else if (stamp !== this.#stamp && this.turns.length && (await this.#sync(LATEST))) {
      if (!stamp) this.#stamp = "";
      this.advance();
    }
    await super.poll();
  }

  async refresh() {
    if (this.turns.length && (await this.#sync(LATEST))) this.advance();
  }

  async add(fields, onTaken) {
    await this.#enlist();
    await super.add(fields, onTaken);
  }

  save(record) {
    const { storage } = this.workspace;
    if (!record.runId) return storage.updateTurn(this.address, record);
    if (record.sentAt === undefined) return null;
    record.sentAt = undefined;
    return storage.deleteTurn(this.address, record);
  }

  /** The server has the queue. The page only keeps the order, and spares its connections. */
  holdsBack(earlier, turn) {
    const { record, work, summary } = turn;
    if (!record.runId) return turn.isUnsent && !earlier.record.runId;
    const hasBegun = work.time > 0 || (summary !== null && summary.status !== "queued");
    return earlier.isAtWork && !hasBegun && !record.isStopAsked;
  }

  fieldsFor({ record }) {
    return { thread: this.#id, replaces: record.replaces };
  }

  /** If the task is the same, the server sends the turn's messages again too. */
  messageOf({ record: { task, inputs, files } }) {
    return { task, inputs, files };
  }

  /** Whether an unread message of an ended turn has become a turn of its own. */
  hasPassedOn(turn) {
    return turn.work.hasEnded && !turn.needsAnotherTry && converses(this.node);
  }

  onStage(turn) {
    this.#version++;
    // After a lost reply, the thread had this run before the page learnt whose it is.
    const runId = turn?.record.runId;
    const twin = this.turns.find((each) => runId && each !== turn && each.record.runId === runId);
    if (twin && this.turns.includes(turn)) {
      twin.close();
      this.turns.splice(this.turns.indexOf(turn), 1);
      this.turns[this.turns.indexOf(twin)] = turn;
      turn.summary = twin.summary;
    }
    super.onStage(turn);
  }

  /** Until the server lists it, only the browser can remember this one's id. */
  async #enlist() {
    if (!(this.node.can_list && this.turns.some((turn) => turn.record.runId)))
      await this.workspace.catalog.change(this.address, {}, { creates: true });
  }

  /** Takes the server's turns. Returns `false` if the page has changed the thread meanwhile. */
  async #sync(limit) {
    const version = this.#version;
    const { info, summaries, isWhole } = await this.#fetch(limit);
    const isStarting = this.turns.some((turn) => turn.isActive && !turn.record.runId);
    if (this.isClosed || version !== this.#version || isStarting) return false;
    const known = new Map(this.turns.map((turn) => [turn.record.runId, turn]));
    const end = isWhole ? 0 : this.turns.indexOf(known.get(summaries[0].run_id));
    if (end < 0) return this.#sync(LARGEST_PAGE);
    const turns = [
      ...this.turns.slice(0, end),
      ...summaries.map((summary) => this.#updated(known.get(summary.run_id), summary)),
      ...this.turns.slice(end).filter((turn) => !turn.record.runId),
    ];
    const kept = new Set(turns);
    for (const turn of this.turns) if (!kept.has(turn)) turn.close();
    this.turns = turns;
    this.isNew &&= turns.length > 0;
    this.#stamp = stampOf(info);
    return true;
  }

  /** With `LARGEST_PAGE`, this reads all the pages. */
  async #fetch(limit) {
    const { server } = this.workspace;
    try {
      const info = await server.thread(this.#id, limit);
      let { turns: summaries, next } = info;
      while (next && limit === LARGEST_PAGE) {
        const earlier = await server.thread(this.#id, limit, next);
        [summaries, next] = [[...earlier.turns, ...summaries], earlier.next];
      }
      return { info, summaries, isWhole: !next };
    } catch (error) {
      if (![404, 422].includes(error.status)) throw error;
      return { info: null, summaries: [], isWhole: true };
    }
  }

  #updated(known, summary) {
    const ended = known?.work.hasEnded ? known.work.done.metadata : null;
    // Somebody else has retried it, or the page had lost a run that has since ended.
    const isStale = ended ? ended.status !== summary.status : known?.lostTo && hasEnded(summary);
    const turn = known && !isStale ? known : this.newTurn(recordOf(summary));
    turn.summary = summary;
    if (turn !== known && hasEnded(summary)) turn.showSummary();
    return turn;
  }
}
