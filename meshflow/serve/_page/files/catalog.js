// The list of conversations: the server's threads, and those that the browser keeps.

import { threadAddress, threadIn } from "./address.js";
import { unlessGone } from "./server.js";
import { FIRST_ADDRESS } from "./storage.js";

const LARGEST_PAGE = 1000;
const LATEST = 50;
const TITLE_CHARACTERS = 80;

const isOpen = ({ status }) => ["running", "paused"].includes(status);

/** An entry has an `address`, a `title`, a `status`, and when it was `updated`, in seconds. */
export class Catalog {
  /** The latest first. */
  entries = [];
  isLoaded = false;
  /** What the browser has. Of a thread it has an entry only while the server does not list it. */
  #kept = new Map();
  #threads = new Map();
  #next = null;
  #version = 0;
  #workspace;

  constructor(workspace) {
    this.#workspace = workspace;
  }

  get hasMore() {
    return this.#next !== null;
  }

  get #hasThreads() {
    return this.#workspace.node.enabled.includes("threads");
  }

  get #isListed() {
    return this.#hasThreads && this.#workspace.node.can_list;
  }

  get(address) {
    return this.#threads.get(address) ?? this.#kept.get(address);
  }

  async loadKept() {
    const { storage } = this.#workspace;
    const version = this.#version;
    const entries = await storage.entries();
    if (storage.hasFailed) return;
    if (version !== this.#version) return this.loadKept();
    this.#kept = new Map(entries.map((entry) => [entry.address, entry]));
    const records = this.#kept.has(FIRST_ADDRESS) ? null : await storage.turns(FIRST_ADDRESS);
    if (records?.length) {
      const { startedAt, runId, hasEnded } = records.at(-1);
      const about = { updated: startedAt / 1000, runId, status: hasEnded ? "" : "running" };
      await this.change(FIRST_ADDRESS, { ...about, title: titleOf(records[0]) }, { creates: true });
    }
    this.#changed();
  }

  /** Reads the next page of the server's list. */
  async loadMore() {
    const { threads, next } = await this.#workspace.server.threads(LARGEST_PAGE, this.#next);
    for (const entry of threads.map(entryOf)) this.#threads.set(entry.address, entry);
    this.#next = next;
    this.#changed();
  }

  /** `open` has the addresses of this tab's conversations, which report their own runs. */
  async poll(open) {
    if (this.#isListed) await (this.isLoaded ? this.#pollLatest() : this.loadMore());
    if (!this.isLoaded) {
      this.isLoaded = true;
      this.#changed();
    }
    for (const entry of [...this.#kept.values()]) {
      const isHere = open.has(entry.address);
      if (this.#threads.has(entry.address)) {
        this.#kept.delete(entry.address);
        await this.#workspace.storage.deleteEntry(entry.address);
      } else if (threadIn(entry.address)) {
        if (this.#hasThreads && !this.#isListed && (isHere || isOpen(entry)))
          await this.#pollThread(entry);
      } else if (!isHere && isOpen(entry) && entry.runId) {
        await this.#pollRun(entry);
      }
    }
  }

  /** Notes how a conversation of this tab stands. */
  note({ address, turns }) {
    const entry = this.#kept.get(address);
    if (!entry) return null;
    if (!turns.length) return this.forget(address);
    const going = turns.find((turn) => turn.isActive);
    return this.change(address, {
      title: entry.isRenamed ? entry.title : titleOf(turns[0].record),
      updated: Math.max(turns.at(-1).record.startedAt / 1000, turns.at(-1).work.time),
      runId: going?.record.runId,
      status: going ? (going.isAtWork ? "running" : "paused") : "",
    });
  }

  async change(address, changes, options = {}) {
    const entry = this.#kept.get(address);
    if (!(entry || options.creates)) return;
    const start = entry ? {} : { title: "", updated: this.#workspace.server.now };
    this.#version++;
    this.#kept.set(address, { ...start, ...entry, ...changes, address });
    this.#changed();
    await this.#workspace.storage.changeEntry(address, { ...start, ...changes }, options);
  }

  async rename(address, title) {
    const id = threadIn(address);
    const entry = id && entryOf(await this.#workspace.server.renameThread(id, title));
    if (this.#threads.has(address)) this.#threads.set(address, entry);
    this.#version++;
    this.#changed();
    await this.change(address, { title, isRenamed: true });
  }

  /** Deletes all that the browser has of it. */
  forget(address) {
    this.#version++;
    this.#kept.delete(address);
    this.#threads.delete(address);
    this.#changed();
    return this.#workspace.storage.delete(address);
  }

  async #pollLatest(limit = LATEST) {
    const version = ++this.#version;
    const { threads, next } = await this.#workspace.server.threads(limit);
    if (version !== this.#version) return;
    const last = threads.at(-1);
    const hasGap = next !== null && this.get(threadAddress(last.id))?.updated !== last.updated;
    if (hasGap && limit === LATEST) return this.#pollLatest(LARGEST_PAGE);
    const isOlder = (entry) => next !== null && !hasGap && entry.updated < last.updated;
    const entries = [...threads.map(entryOf), ...[...this.#threads.values()].filter(isOlder)];
    this.#threads = new Map(entries.reverse().map((entry) => [entry.address, entry]));
    if (hasGap || next === null) this.#next = next;
    this.#changed();
  }

  async #pollThread(entry) {
    const { address } = entry;
    const version = this.#version;
    const info = await this.#workspace.server.thread(threadIn(address), 1).catch(unlessGone);
    if (version !== this.#version) return;
    const { title = entry.title, updated = entry.updated, status = "gone" } = info;
    if ([title !== entry.title, updated !== entry.updated, status !== entry.status].some(Boolean)) {
      await this.change(address, { title, updated, status });
    }
  }

  async #pollRun({ address, runId, status: known }) {
    const { status = "" } = await this.#workspace.server.run(runId).catch(unlessGone);
    const isSameRun = this.#kept.get(address)?.runId === runId;
    if (!isSameRun || status === known) return;
    await this.change(address, { status });
    if (!isOpen({ status })) await this.#workspace.catchUp(address);
  }

  #changed() {
    const isShown = ({ address }) => this.#hasThreads || !threadIn(address);
    const entries = [...new Map([...this.#kept, ...this.#threads]).values()].filter(isShown);
    this.entries = entries.sort((one, other) => other.updated - one.updated);
    this.#workspace.hooks.onChange();
  }
}

const entryOf = ({ id, owner, title, updated, status }) => {
  return { address: threadAddress(id), owner, title, updated, status };
};

function titleOf({ task, inputs = {}, files }) {
  const text = (task ?? inputs.task ?? Object.values(inputs).join(", ")).trim();
  const whole = text || files.map((file) => file.name).join(" ");
  const start = whole.slice(0, 4 * TITLE_CHARACTERS).replace(/\s+/g, " ");
  return [...start].slice(0, TITLE_CHARACTERS).join("");
}
