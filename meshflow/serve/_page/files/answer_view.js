// A turn's answer: plain text while it is written, and Markdown once it is whole.

import { element, GrowingText, setText } from "./dom.js";
import { button, makeLink } from "./widgets.js";

const TAGS =
  /^(a|blockquote|br|code|em|h[1-6]|hr|li|[ou]l|p|pre|s|strong|table|tbody|thead|t[dhr]|div)$/;

/** An answer of more lines than this is folded, so that the work beneath it stays in reach. */
const LONG_LINES = 60;
const LINE_CHARACTERS = 100;

const linesIn = (text) =>
  text.split("\n").reduce((lines, line) => lines + Math.ceil(line.length / LINE_CHARACTERS), 0);

/** `tree` is from serve/_page/markdown.py. Its tags and links are checked here again. */
function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, { href = "", start, align }, ...children] = tree;
  const made = element(TAGS.test(tag) ? tag : "span");
  for (const child of children) made.append(build(child));
  if (tag === "a") makeLink(made, href);
  if (start !== undefined) made.start = start;
  if (align) made.style.textAlign = align;
  if (tag === "div") for (const block of made.children) block.dir = "auto";
  if (/^h\d$/.test(tag)) made.ariaLevel = String(2 + Number(tag[1])); // beneath the page's own
  return made;
}

export class AnswerView {
  element = element("section.answer", { ariaLabel: "Answer", ariaLive: "polite" });
  copyButton = button("button.quiet", "Copy", () => this.#copy());
  foldButton = button("button.fold", "", () => this.#toggle());
  /** Whether the reader has watched it being written. */
  wasLive = false;
  #source = null;
  #growing = null;
  #text = "";
  #isLong = false;
  #isOpened = null;
  #onToggle;

  constructor(onToggle) {
    this.#onToggle = onToggle;
    // The keyboard must not reach a link that is folded away.
    this.element.addEventListener("focusin", ({ target }) => {
      if (this.#isFolded && target.matches(":focus-visible")) this.#toggle();
    });
    this.copyButton.addEventListener("blur", () => {
      this.copyButton.textContent = "Copy";
    });
  }

  update({ work, record }) {
    const { done, liveAnswer } = work;
    // Each of these is an object that stays the same for as long as it is what should be shown.
    const markdown = done?.metadata.value_json ? null : record.markdown;
    const source = done?.content ? (markdown ?? done) : liveAnswer;
    this.#text = done?.content ? (done.metadata.value_json ?? done.content) : liveAnswer?.text;
    if (source !== this.#source) {
      this.#isLong = Boolean(done?.content) && linesIn(this.#text) > LONG_LINES;
      this.#source = source;
      this.#growing = null;
      this.element.replaceChildren(this.#elementFor(source, work));
    }
    this.#growing?.update(this.#text ?? "");
    this.wasLive ||= Boolean(liveAnswer && !done);
    this.element.ariaBusy = String(!work.hasEnded); // a screen reader waits for the whole
    this.element.hidden = !this.#text;
    this.copyButton.hidden = !(this.#text && work.hasEnded);
    this.#showFold();
  }

  /** One that the reader has watched being written stays open, since they may be reading it. */
  get #isFolded() {
    return this.#isLong && !(this.#isOpened ?? this.wasLive);
  }

  #toggle() {
    this.#isOpened = this.#isFolded;
    this.#onToggle();
    this.#showFold();
    if (this.#isFolded) this.foldButton.scrollIntoView({ block: "nearest" });
  }

  #showFold() {
    this.element.classList.toggle("folded", this.#isFolded);
    this.foldButton.hidden = !this.#isLong;
    this.foldButton.ariaExpanded = String(!this.#isFolded);
    setText(this.foldButton, this.#isFolded ? "Show the whole answer" : "Fold the answer");
  }

  #elementFor(source, work) {
    if (Array.isArray(source)) return Object.assign(build(source), { className: "markdown" });
    const isValue = source === work.done && source?.metadata.value_json;
    this.#growing = new GrowingText(isValue ? "pre.value" : "div.plain");
    return this.#growing.element;
  }

  /** A page that is served over plain HTTP to another machine has no clipboard. */
  async #copy() {
    try {
      await navigator.clipboard.writeText(this.#text);
      this.copyButton.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(this.element);
      this.copyButton.textContent = "Selected: press Ctrl+C";
    }
  }
}
