// Paints the whole page from a workspace, at most once a frame.

import { ConversationView } from "./conversation_view.js";
import { byId, element, setEnabled, setText } from "./dom.js";
import { InboxView } from "./inbox_view.js";
import { ListView } from "./list_view.js";
import { showStatus } from "./widgets.js";
import { count } from "./words.js";

// However fast tokens come, they are painted at most this often. The timeline moves more slowly.
const PAINT_MS = 40;
const TICK_MS = 250;

export class Screen {
  /** The last message started no run. */
  wasRefused = false;
  showsInbox = false;
  #workspace = null;
  #conversation;
  #list;
  #inbox = new InboxView();
  #changedTurns = new Set();
  #isScheduled = false;
  #tick = null;

  /** `actions` are what the buttons do. */
  constructor(actions) {
    this.#conversation = new ConversationView(actions, (turn) => this.schedule(turn));
    this.#list = new ListView(actions);
    this.#paintControls(null);
  }

  show(workspace) {
    const { name, kind } = workspace.node;
    this.#workspace = workspace;
    setText(byId("name"), name);
    setText(byId("kind"), kind);
    // An unnamed team has its members' names, joined by plus signs, and may break only there.
    const parts = name.split(/(?<=\+)/).flatMap((part) => [part, element("wbr")]);
    byId("invitation").replaceChildren("Try ", ...parts);
    for (const id of ["menu", "new", "side"]) byId(id).hidden = false;
    this.schedule();
  }

  follow() {
    this.#conversation.follow();
  }

  schedule(changedTurn = null) {
    if (changedTurn) this.#changedTurns.add(changedTurn);
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    // A tab in the background gets no frames, but its title should still tell of a waiting call.
    setTimeout(() => {
      if (document.hidden) this.#paint();
      else requestAnimationFrame(() => this.#paint());
    }, PAINT_MS);
  }

  #paint() {
    const [workspace, changed] = [this.#workspace, this.#changedTurns];
    const conversation = workspace?.current ?? null;
    this.#isScheduled = false;
    this.#changedTurns = new Set();
    clearTimeout(this.#tick);
    document.body.classList.toggle("at-inbox", this.showsInbox && workspace !== null);
    this.#paintControls(conversation);
    if (!workspace) return;
    this.#list.paint(workspace, this.showsInbox ? null : conversation?.address);
    this.#inbox.paint(workspace, this.showsInbox);
    this.#conversation.paint(conversation, changed, workspace.server.now);
    const live = conversation?.liveTurn;
    if (live?.isAtWork) this.#tick = setTimeout(() => this.schedule(live), TICK_MS);
  }

  #paintControls(conversation) {
    const { turns = [], liveTurn, isBusy = false, isForeign = false } = conversation ?? {};
    const going = turns.findLast((turn) => turn.isAtWork && !turn.isHeld) ?? liveTurn;
    this.wasRefused &&= !going?.isActive;
    let status = this.wasRefused ? "refused" : (liveTurn?.status ?? "ready");
    if (going?.isActive) status = going.status;
    else if (conversation?.isSending) status = "starting";
    showStatus(byId("status"), status);
    setEnabled(byId("stop"), isBusy);
    setText(byId("outbox"), conversation ? outboxOf(conversation) : "");
    setText(byId("obstacle-text"), turns.length ? conversation.obstacle : "");
    byId("obstacle").hidden = !byId("obstacle-text").textContent;
    byId("adopt").hidden = !isForeign;
    this.#paintTitle(conversation, status);
  }

  #paintTitle(conversation, status) {
    const { node, catalog, inbox } = this.#workspace ?? {};
    const waiting = inbox?.calls.length ? `${inbox.calls.length} waiting` : "";
    const place = this.showsInbox ? "Inbox" : catalog?.get(conversation?.address)?.title;
    const parts = [
      status === "waiting" ? "Waiting for you" : waiting,
      place,
      node?.name,
      "meshflow",
    ];
    setText(document.querySelector("title"), parts.filter(Boolean).join(" · "));
  }
}

/** What has become of the messages that were sent while a run is going, or what will. */
function outboxOf({ turns, steered, sendsHistory }) {
  const going = turns.filter((turn) => turn.isActive);
  const unread = going.flatMap((turn) => turn.steering.all).filter((m) => m.state === "unread");
  const queued = going.filter((turn) => turn.isHeld);
  if (unread.length) return `${count(unread.length, "message")} not read yet.`;
  if (queued.length) return `${count(queued.length, "message")} queued.`;
  if (steered?.waiting.some((call) => !call.is_question)) {
    return "A message now would withdraw the call that waits.";
  }
  if (steered) return "A message now goes to this run.";
  const isQueuing = going.some((turn) => sendsHistory || turn.isAtWork);
  return isQueuing ? "A message now waits its turn." : "";
}
