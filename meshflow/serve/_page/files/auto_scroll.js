// Keeps the live part of a turn in view, until the reader scrolls somewhere else.

const MARGIN = 16;

export class AutoScroll {
  isOn = true;
  #scroller;
  #lastSet = 0;

  /** `onScroll` is called when the reader has scrolled. */
  constructor(scroller, onScroll) {
    this.#scroller = scroller;
    scroller.addEventListener("scroll", () => {
      // The browser scrolls up by itself when the content has shrunk.
      const end = scroller.scrollHeight - scroller.clientHeight;
      if (Math.abs(scroller.scrollTop - Math.min(this.#lastSet, end)) > 2) {
        this.#turn(false);
        onScroll();
      }
    });
    this.#turn(true);
  }

  resume() {
    this.#lastSet = this.#scroller.scrollTop;
    this.#turn(true);
  }

  /** Shows `turn` from its start, or from as much further down as the end of `focalPoint` needs. */
  show(turn, focalPoint) {
    if (!this.isOn) return;
    const view = this.#scroller.getBoundingClientRect();
    const toStart = turn.getBoundingClientRect().top - view.top - MARGIN;
    const toFocus = focalPoint && focalPoint.getBoundingClientRect().bottom - view.bottom + MARGIN;
    this.#scroller.scrollTop += Math.max(toStart, toFocus ?? toStart);
    this.#lastSet = this.#scroller.scrollTop;
  }

  isInView(target) {
    const [box, view] = [target, this.#scroller].map((each) => each.getBoundingClientRect());
    return box.bottom > view.top && box.top < view.bottom;
  }

  #turn(isOn) {
    this.isOn = isOn;
    // The browser's own anchoring would pass for the reader's scrolling.
    this.#scroller.style.overflowAnchor = isOn ? "none" : "auto";
  }
}
