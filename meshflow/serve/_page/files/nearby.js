// Fetches the details of the turns that are in view or near it, and of no others.

const AT_ONCE = 2;

export class Nearby {
  #turnOf = new WeakMap();
  #wanted = new Set();
  #loading = 0;
  #observer;

  constructor(scroller) {
    const onEntries = (entries) => {
      for (const { target, isIntersecting } of entries) {
        if (isIntersecting) this.#wanted.add(target);
        else this.#wanted.delete(target);
      }
      this.#loadNext();
    };
    this.#observer = new IntersectionObserver(onEntries, {
      root: scroller,
      rootMargin: "100% 0px",
    });
  }

  watch(element, turn) {
    this.#turnOf.set(element, turn);
    this.#observer.observe(element);
  }

  clear() {
    this.#observer.disconnect();
    this.#wanted.clear();
  }

  /** The one that came last is first, since that is where the reader is heading. */
  #loadNext() {
    while (this.#loading < AT_ONCE && this.#wanted.size) {
      const element = [...this.#wanted].at(-1);
      this.#wanted.delete(element);
      this.#loading++;
      this.#turnOf
        .get(element)
        .loadDetails()
        .then(() => {
          this.#loading--;
          this.#loadNext();
        });
    }
  }
}
