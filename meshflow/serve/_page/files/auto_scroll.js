// Keeps the live part of a turn in view, until the reader turns to something else.

const MARGIN = 16;
const SLACK = 2;

export class AutoScroll {
  isOn = true;
  #scroller;
  #lastSet = 0;

  /** `onScroll` is called when the reader has scrolled. */
  constructor(scroller, onScroll) {
    this.#scroller = scroller;
    scroller.addEventListener("scroll", () => {
      // The browser scrolls up by itself when the content has shrunk.
      const expected = Math.min(this.#lastSet, this.#end);
      if (this.isOn && Math.abs(scroller.scrollTop - expected) <= SLACK) return;
      this.#turn(false);
      onScroll();
    });
    scroller.addEventListener(
      "click",
      ({ target }) => target.closest("summary") && this.#turn(false),
    );
    document.addEventListener("selectionchange", () => {
      const selection = getSelection();
      if (!selection.isCollapsed && scroller.contains(selection.anchorNode)) this.#turn(false);
    });
    this.#turn(true);
  }

  get isAtEnd() {
    return this.#scroller.scrollTop >= this.#end - SLACK;
  }

  get #end() {
    return this.#scroller.scrollHeight - this.#scroller.clientHeight;
  }

  pause() {
    this.#turn(false);
  }

  resume() {
    this.#lastSet = this.#scroller.scrollTop;
    this.#turn(true);
  }

  /** Shows `turn` from its start, or from as much further down as the end of `focalPoint` needs. */
  show(turn, focalPoint) {
    if (!this.isOn) return;
    const toStart = this.#offsetsOf(turn).top - MARGIN;
    const toFocus = focalPoint
      ? this.#offsetsOf(focalPoint).bottom - this.#height + MARGIN
      : toStart;
    this.#scroller.scrollTop += Math.max(toStart, toFocus);
    this.#lastSet = this.#scroller.scrollTop;
  }

  shows(target) {
    const { top, bottom } = this.#offsetsOf(target);
    return bottom > 0 && top < this.#height;
  }

  showsEndOf(target) {
    const { bottom } = this.#offsetsOf(target);
    return bottom > 0 && bottom <= this.#height;
  }

  get #height() {
    return this.#scroller.clientHeight;
  }

  /** From the top of what is in view. */
  #offsetsOf(target) {
    const { top, bottom } = target.getBoundingClientRect();
    const origin = this.#scroller.getBoundingClientRect().top;
    return { top: top - origin, bottom: bottom - origin };
  }

  #turn(isOn) {
    this.isOn = isOn;
    // The browser's own anchoring would pass for the reader's scrolling.
    this.#scroller.style.overflowAnchor = isOn ? "none" : "auto";
  }
}
