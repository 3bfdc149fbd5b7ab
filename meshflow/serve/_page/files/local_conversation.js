// A conversation that the browser keeps. Each message carries the earlier turns as its history.

import { Conversation } from "./conversation.js";
import { converses, historyOf, notesOf } from "./history.js";
import { idOf, merge, progressOf } from "./storage.js";

const FROM_BEFORE_THREADS =
  "The server now keeps conversations itself, and cannot go on with this one. Press New.";
const FROM_ELSEWHERE =
  "Another project, or one with other agents or tools, began this conversation on this address.";

export class LocalConversation extends Conversation {
  sendsHistory = true;
  /** It has been opened out of view, to store how its run has ended. */
  isCatchingUp = false;
  #passingOn = 0;

  get needsPage() {
    const isBehind = this.isCatchingUp && (this.isBusy || !this.isLoaded);
    return super.needsPage || isBehind || this.#passingOn > 0;
  }

  /** Whether a different project now serves a node of the same name here. */
  get isForeign() {
    const projects = this.workspace.catalog.get(this.address)?.projects ?? [this.node.project];
    return converses(this.node) && !this.#isOutdated && !projects.includes(this.node.project);
  }

  get obstacle() {
    if (this.#isOutdated) return FROM_BEFORE_THREADS;
    return this.isForeign ? FROM_ELSEWHERE : "";
  }

  get #isOutdated() {
    return this.node.enabled.includes("threads");
  }

  /** Lets this project go on with it. Replicas may differ, so the earlier ones stay. */
  adopt() {
    const { catalog } = this.workspace;
    const projects = new Set(catalog.get(this.address)?.projects).add(this.node.project);
    return catalog.change(this.address, { projects: [...projects] }, { creates: true });
  }

  /** Takes what is stored, which another tab may have changed. */
  async load() {
    const before = [...this.turns];
    const records = await this.workspace.storage.turns(this.address);
    if (this.isClosed) return;
    if (records && !this.workspace.storage.hasFailed) {
      const stored = new Set(records.map(idOf));
      this.drop(before.filter((turn) => !stored.has(idOf(turn.record))));
    }
    const known = new Map(this.turns.map((turn) => [idOf(turn.record), turn]));
    for (const record of (records ?? []).filter((each) => !this.wasDropped(each))) {
      const turn = known.get(idOf(record));
      if (!turn) {
        this.turns.push(this.newTurn(record));
      } else if (!turn.isActive && progressOf(record) > progressOf(turn.record)) {
        turn.close();
        this.turns[this.turns.indexOf(turn)] = this.newTurn(record);
      } else {
        merge(turn.record, record);
        if (record.sent) this.workspace.hooks.onChange(turn);
      }
    }
    this.turns.sort((one, other) => one.record.startedAt - other.record.startedAt);
    this.isLoaded = true;
    this.advance();
    this.poll();
  }

  async add(fields, onTaken) {
    const first = this.turns.findIndex(({ record }) => record.runId === fields.replaces);
    const notes = fields.replaces ? { notes: notesOf(this.turns.slice(first)) } : {};
    // The browser lacks the bytes of a file that another client sent to the run.
    const files = fields.files.filter((file) => file.data !== undefined);
    if (!this.isForeign) await this.adopt();
    await super.add({ ...fields, ...notes, files }, onTaken);
  }

  save(record) {
    return this.workspace.storage.updateTurn(this.address, record);
  }

  holdsBack(_earlier, turn) {
    return turn.isUnsent;
  }

  fieldsFor(turn) {
    const { record } = turn;
    const end = this.turns.findIndex(
      (each) => each === turn || (record.replaces && each.record.runId === record.replaces),
    );
    return { history: historyOf(converses(this.node) ? this.turns.slice(0, end) : [], record) };
  }

  messageOf(turn) {
    return this.amended(turn);
  }

  advance() {
    // Whoever stopped a turn does not want the next to begin by itself.
    const first = this.turns.findIndex((turn) => turn.isUnsent && turn.record.wasQueued);
    if (this.turns[first - 1]?.status === "cancelled") {
      this.takeBack(this.turns.filter((turn) => turn.isUnsent));
    }
    for (const turn of this.turns) this.#passOnUnread(turn);
    super.advance();
  }

  /** As in a thread, the messages that came too late for an answer start turns of their own. */
  async #passOnUnread(turn) {
    const { record, work } = turn;
    if (!record.sent || !work.hasEnded || turn.needsAnotherTry) return;
    const late = this.sentTo(turn).filter(({ key, state }) => key && state === "unread");
    if (!late.length) return;
    record.passedOn = [...(record.passedOn ?? []), ...late.map(({ key }) => key)];
    this.#passingOn++;
    for (const { key, text, files, sentAt } of late) {
      const message = record.inputs ? { inputs: { ...record.inputs, task: text } } : { task: text };
      // Another tab that does this too makes the same record.
      await this.add({ ...message, files, key, startedAt: sentAt, wasQueued: true });
    }
    this.#passingOn--;
    turn.save();
  }

  /** Whether an unread message of an ended turn has become a turn of its own. */
  hasPassedOn({ record }, message) {
    return record.passedOn?.includes(message.key) ?? false;
  }
}
