// Paints a conversation: its turns, the status and buttons, and what is scrolled into view.

import { AutoScroll } from "./auto_scroll.js";
import { byId, memoize, setChildren, setEnabled, setText } from "./dom.js";
import { TurnView } from "./turn_view.js";
import { showStatus } from "./widgets.js";

// However fast tokens come, they are painted at most this often. The timeline moves more slowly.
const PAINT_MS = 40;
const TICK_MS = 250;

export class Screen {
  /** The last message started no run. */
  wasRefused = false;
  #conversation = null;
  #server;
  #viewOf;
  #autoScroll = new AutoScroll(byId("scroller"), () => this.#onScroll());
  #changedTurns = new Set();
  #isScheduled = false;
  #lastTurn = null;
  #tick = null;

  /** `onRetry` is given a turn to send again. `onIdle` is called when no call is left to answer. */
  constructor(server, { onRetry, onIdle }) {
    this.#server = server;
    this.#viewOf = memoize(
      (turn) =>
        new TurnView(turn, this.#conversation.node, {
          onChange: () => this.schedule(turn),
          onAnswered: () => this.follow(),
          onRetry: () => onRetry(turn),
          onIdle,
        }),
    );
    byId("follow").addEventListener("click", () => {
      this.#viewOf(this.#lastTurn).focus();
      this.follow();
    });
    this.#paint();
  }

  show(conversation) {
    const { name, kind } = conversation.node;
    this.#conversation = conversation;
    setText(byId("name"), name);
    setText(byId("kind"), kind);
    setText(byId("invitation"), `Try ${name}`);
    this.follow();
  }

  follow() {
    this.#autoScroll.resume();
    this.schedule();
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

  /** A reader who comes back down to the live end wants to follow it again. */
  #onScroll() {
    const last = this.#lastTurn;
    const isBack = last?.isActive && this.#autoScroll.isAtEnd;
    if (isBack && this.#autoScroll.showsEndOf(this.#viewOf(last).focalPoint)) this.follow();
    else this.schedule();
  }

  #paint() {
    const turns = this.#conversation?.turns ?? [];
    const last = turns.at(-1) ?? null;
    const elements = turns.map((turn) => {
      const view = this.#viewOf(turn);
      if (this.#changedTurns.has(turn) || last !== this.#lastTurn || !view.element.isConnected) {
        view.update({ now: this.#server.now, isLast: turn === last });
      }
      return view.element;
    });
    this.#isScheduled = false;
    this.#changedTurns.clear();
    this.#lastTurn = last;
    setChildren(byId("turns"), elements);
    byId("welcome").hidden = !this.#conversation?.isLoaded || turns.length > 0;
    this.#paintControls();
    this.#paintPosition();
    clearTimeout(this.#tick);
    if (last?.isActive && !last.work.isPaused) {
      this.#tick = setTimeout(() => this.schedule(last), TICK_MS);
    }
  }

  #paintControls() {
    const conversation = this.#conversation;
    const isBusy = Boolean(conversation?.isBusy);
    let status = this.wasRefused ? "refused" : (this.#lastTurn?.status ?? "ready");
    if (isBusy) status = conversation.turns.findLast((turn) => turn.isActive)?.status ?? "starting";
    showStatus(byId("status"), status);
    setEnabled(byId("stop"), isBusy);
    setEnabled(byId("send"), !isBusy);
    const title = [status === "waiting" && "Waiting for you", conversation?.node.name, "meshflow"];
    setText(document.querySelector("title"), title.filter(Boolean).join(" · "));
  }

  /** The button is always there for the keyboard, and is seen once the reader has scrolled away. */
  #paintPosition() {
    const [last, button, autoScroll] = [this.#lastTurn, byId("follow"), this.#autoScroll];
    button.hidden = !last;
    if (!last) return;
    const view = this.#viewOf(last);
    autoScroll.show(view.element, view.focalPoint);
    const isThere = last.isActive
      ? autoScroll.showsEndOf(view.focalPoint)
      : autoScroll.shows(view.reply);
    button.classList.toggle("unneeded", autoScroll.isOn || isThere);
    if (last.waiting.length) setText(button, "Go to the waiting call");
    else setText(button, last.isActive ? "Follow the run" : "Go to the answer");
  }
}
