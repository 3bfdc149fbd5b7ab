// Keeps the forms of waiting calls in their places while the list changes.

import { KeyedViews } from "./dom.js";

/**
 * An answered call keeps its place while any after it waits, or another's Approve would slide
 * under the pointer. That holds for the reader's own answer too, whose reply may be slow.
 */
export class QuestionList {
  #views;
  #keyOf;
  #shown = [];

  constructor(keyOf, make) {
    this.#keyOf = keyOf;
    this.#views = new KeyedViews(keyOf, make);
  }

  /** Returns the elements. `more` is passed to each view's `update`. */
  update(calls, ...more) {
    const fresh = new Map(calls.map((call) => [this.#keyOf(call), call]));
    const last = this.#shown.findLastIndex((call) => fresh.has(this.#keyOf(call)));
    const known = new Set(this.#shown.slice(0, last + 1).map(this.#keyOf));
    this.#shown = [
      ...this.#shown
        .slice(0, last + 1)
        .map((call) => fresh.get(this.#keyOf(call)) ?? { ...call, isGone: true }),
      ...calls.filter((call) => !known.has(this.#keyOf(call))),
    ];
    return this.#views.update(this.#shown, ...more).map((view) => view.element);
  }

  /** The reader has looked away, so the calls may move. */
  closeGaps() {
    this.#shown = [];
  }
}
