// Paints a conversation's turns, and keeps the live part of them in view.

import { AutoScroll } from "./auto_scroll.js";
import { byId, memoize, setChildren, setText } from "./dom.js";
import { Nearby } from "./nearby.js";
import { TurnView } from "./turn_view.js";

export class ConversationView {
  #conversation = null;
  #actions;
  #schedule;
  #viewOf;
  #autoScroll = new AutoScroll(byId("scroller"), () => this.#onScroll());
  #nearby = new Nearby(byId("scroller"));
  #places = new WeakMap();
  #live = null;

  /** `schedule` asks for a `paint`, and is given the turn that has changed if it is one. */
  constructor(actions, schedule) {
    this.#actions = actions;
    this.#schedule = schedule;
    byId("follow").addEventListener("click", () => {
      const view = this.#viewOf(this.#overlooked ?? this.#live);
      view.focus();
      if (!this.#overlooked) return this.follow();
      this.#autoScroll.pause();
      view.focalPoint.scrollIntoView({ block: "center" });
    });
  }

  follow() {
    this.#autoScroll.resume();
    this.#schedule();
  }

  /** `conversation` may be `null`. `changed` has the turns that have changed since the last time. */
  paint(conversation, changed, now) {
    if (conversation !== this.#conversation) this.#show(conversation);
    const { turns = [], liveTurn = null, firstReplaceable, obstacle } = conversation ?? {};
    const elements = turns.map((turn, index) => {
      const view = this.#viewOf(turn);
      const place = {
        isLive: turn === liveTurn,
        isLast: index === turns.length - 1,
        mayReplace: index >= firstReplaceable && !obstacle,
      };
      const signature = String([place.isLive, place.isLast, place.mayReplace, turn.isHeld]);
      if (changed.has(turn) || signature !== this.#places.get(view)) view.update(place, now);
      this.#places.set(view, signature);
      return view.element;
    });
    this.#live = liveTurn;
    setChildren(byId("turns"), elements);
    byId("welcome").hidden = !conversation?.isLoaded || turns.length > 0;
    this.#paintPosition();
  }

  /** An earlier turn that waits for the reader, while the latest asks nothing of them. */
  get #overlooked() {
    if (this.#live.isActive) return null;
    return this.#conversation.turns.find((turn) => turn.status === "waiting") ?? null;
  }

  #show(conversation) {
    this.#conversation = conversation;
    this.#nearby.clear();
    this.#autoScroll.resume();
    this.#viewOf = memoize((turn) => {
      const view = new TurnView(turn, conversation, this.#actions, {
        onChange: () => this.#schedule(turn),
        onHold: () => this.#autoScroll.pause(),
        onFollow: () => turn === this.#live && this.follow(),
      });
      this.#nearby.watch(view.element, turn);
      return view;
    });
  }

  /** A reader who comes back down to the live end wants to follow it again. */
  #onScroll() {
    const live = this.#live;
    const isBack = live?.isActive && this.#autoScroll.isAtEnd;
    if (isBack && this.#autoScroll.showsEndOf(this.#viewOf(live).focalPoint)) this.follow();
    else this.#schedule();
  }

  /** The button is always there for the keyboard, and is seen once the reader has scrolled away. */
  #paintPosition() {
    const [live, button, autoScroll] = [this.#live, byId("follow"), this.#autoScroll];
    button.hidden = !live;
    if (!live) return;
    const view = this.#viewOf(live);
    autoScroll.show(view.element, view.focalPoint);
    const overlooked = this.#overlooked && this.#viewOf(this.#overlooked).focalPoint;
    const isThere = live.isActive
      ? autoScroll.showsEndOf(view.focalPoint)
      : autoScroll.shows(overlooked ?? view.reply);
    button.classList.toggle("unneeded", isThere || (autoScroll.isOn && !overlooked));
    if (overlooked || live.waiting.length) setText(button, "Go to the waiting call");
    else setText(button, live.isActive ? "Follow the run" : "Go to the answer");
  }
}
