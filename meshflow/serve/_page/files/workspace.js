// All that one user has of one node: the list, the inbox, and the conversations that are open.

import { threadAddress, threadIn } from "./address.js";
import { Catalog } from "./catalog.js";
import { Inbox } from "./inbox.js";
import { LocalConversation } from "./local_conversation.js";
import { causeOf, unlessGone } from "./server.js";
import { NotStarted, notStarted } from "./starting.js";
import { Stops } from "./stops.js";
import { newId, Storage } from "./storage.js";
import { Thread } from "./thread.js";

/** Each attached run takes one of the browser's six connections, and Stop needs one too. */
const MOST_ATTACHED = 4;

/** The server has been restarted with another node, or now knows the caller as another user. */
export class NodeChanged extends NotStarted {}

/** A conversation was not deleted, since one of its runs may go on. */
export class StillRunning extends Error {}

export const identityOf = (node) => `${node.conversation} ${node.enabled.includes("threads")}`;

export class Workspace {
  /** The conversation in view. */
  current = null;
  isClosed = false;
  #open = new Map();
  #otherTabs;
  #polling = null;
  #mustPollAgain = false;

  /**
   * `hooks` has `onChange`, which gets the turn that has changed if it is one; `onProblem`, which
   * gets a sentence; and `onReturn`, which gets a conversation, its unsent messages and any error.
   */
  constructor(server, node, hooks) {
    const shelf = `${location.pathname} ${node.conversation}`;
    Object.assign(this, { server, node, hooks });
    this.storage = new Storage(shelf, (error) =>
      hooks.onProblem(
        `The browser cannot store this conversation, so a reload will lose it: ${error}`,
      ),
    );
    this.catalog = new Catalog(this);
    this.inbox = new Inbox(this);
    this.stops = new Stops(server, this.storage);
    this.#otherTabs = new BroadcastChannel(`meshflow ${shelf}`);
    this.#otherTabs.onmessage = ({ data }) => this.#hear(data);
  }

  /** Returns the conversation at `address`, which has yet to be loaded, or for "" a new one. */
  open(address) {
    const hasThreads = this.node.enabled.includes("threads");
    const at = address || (hasThreads ? threadAddress(newId()) : `local/${newId()}`);
    if (!this.#open.has(at)) {
      const kind = hasThreads && threadIn(at) ? Thread : LocalConversation;
      const isNew = !address;
      this.#open.set(at, Object.assign(new kind(at, this), { isNew, isLoaded: isNew }));
    }
    this.current = this.#open.get(at);
    this.#closeIdle();
    return this.current;
  }

  /** Stores the end of a run that went on out of view, before the server forgets it. */
  catchUp(address) {
    if (this.#open.has(address)) return null;
    const conversation = Object.assign(new LocalConversation(address, this), {
      isCatchingUp: true,
    });
    this.#open.set(address, conversation);
    return conversation.load();
  }

  /** Asks what has changed. If a round is under way, one more follows it. */
  poll() {
    this.#mustPollAgain = true;
    this.#polling ??= (async () => {
      while (this.#mustPollAgain && !this.isClosed) {
        this.#mustPollAgain = false;
        await Promise.allSettled([this.stops.poll(), this.inbox.poll(), this.#pollConversations()]);
      }
    })().finally(() => {
      this.#polling = null;
    });
    return this.#polling;
  }

  /** Throws `NotStarted` unless a message could now be sent to the same node as the same user. */
  async checkNode(signal) {
    const node = await this.server.describeNode(signal).catch((error) => {
      const stopped = new NotStarted("The run was stopped before the server had answered.");
      throw signal.aborted ? stopped : notStarted(error);
    });
    if (identityOf(node) !== identityOf(this.node)) {
      throw new NodeChanged("The node or the user has changed, so nothing was sent.");
    }
    Object.assign(this.node, node);
    const isAttached = ({ isActive, record }) => isActive && record.runId && !record.isBackground;
    const others = [...this.#open.values()].filter((each) => each !== this.current);
    if (others.filter(({ turns }) => turns.some(isAttached)).length >= MOST_ATTACHED) {
      throw new NotStarted(`${MOST_ATTACHED} other conversations are at work. Stop one, or wait.`);
    }
  }

  async noteChange(conversation) {
    await this.catalog.note(conversation);
    this.#tellOtherTabs(conversation.address);
    this.#closeIdle();
    this.poll();
  }

  async rename(address, title) {
    await this.catalog.rename(address, title);
    this.#tellOtherTabs(address);
  }

  /** Stops its runs, and deletes it. Unless the reader `insists`, it stays if one may go on. */
  async delete(address, { insists = false } = {}) {
    const id = threadIn(address);
    const records = (await this.storage.turns(address)) ?? [];
    try {
      for (const record of records.filter((each) => !each.hasEnded)) await this.#stop(record);
    } catch (error) {
      if (!insists) throw new StillRunning(`A run could not be stopped: ${causeOf(error)}.`);
    }
    if (id) await this.server.deleteThread(id).catch(unlessGone);
    this.#forget(address);
    await this.catalog.forget(address);
    this.#tellOtherTabs(address, { isDeleted: true });
    this.poll();
  }

  /** Hangs up, which stops every attached run. */
  close() {
    this.isClosed = true;
    this.#otherTabs.close();
    for (const conversation of this.#open.values()) conversation.close();
  }

  async #pollConversations() {
    // A conversation must learn of a lost server even if the list cannot be read.
    await this.catalog.poll(new Set(this.#open.keys())).catch(() => {});
    await Promise.allSettled([...this.#open.values()].map((conversation) => conversation.poll()));
  }

  async #stop({ runId, key, sentAt }) {
    const id = runId ?? (sentAt && (await this.server.runByKey(key).catch(unlessGone)).id);
    if (id) await this.server.stop(id).catch(unlessGone);
  }

  #forget(address) {
    const conversation = this.#open.get(address);
    if (!conversation) return;
    conversation.close();
    this.#open.delete(address);
    this.hooks.onChange();
  }

  /** Without storage, a closed conversation could not be opened again. */
  #closeIdle() {
    for (const [address, conversation] of this.#open) {
      const isOnlyCopy = this.storage.hasFailed && !threadIn(address);
      const isNeeded = conversation === this.current || conversation.needsPage || isOnlyCopy;
      if (!isNeeded) this.#forget(address);
    }
  }

  #tellOtherTabs(address, more = {}) {
    if (!this.isClosed) this.#otherTabs.postMessage({ address, ...more });
  }

  /** A tab of the first release sends only a word. */
  async #hear({ address, isDeleted }) {
    if (isDeleted) {
      this.#forget(address);
      this.catalog.forget(address);
    }
    await this.catalog.loadKept();
    if (address && !threadIn(address)) await this.#open.get(address)?.load();
    this.poll();
  }
}
