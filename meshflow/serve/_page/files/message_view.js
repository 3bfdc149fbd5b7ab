// What the reader said in a turn: its message, the form that edits that, and any later messages.

import { element, onSubmit, setChildren } from "./dom.js";
import { button, fileChip, iconButton, PENCIL } from "./widgets.js";
import { listed } from "./words.js";

const bubble = (...children) => element("div.message", {}, ...children);
const chips = (files) => element("ul.files", {}, ...files.map((file) => fileChip(file)));

export class MessageView {
  element = element("div.said");
  #turn;
  #conversation;
  #actions;
  #first;
  #edit;
  #later = element("div.later", { ariaLive: "polite" });
  #shownLater = "[]";

  /** `actions` has `edit(turn, message)` and `reuse(message)`. */
  constructor(turn, conversation, actions) {
    this.#turn = turn;
    this.#conversation = conversation;
    this.#actions = actions;
    this.#edit = iconButton("Edit", PENCIL, () => this.#showEditor());
    this.#edit.title = "Edit this message";
    this.#first = element("div.first", {}, this.#edit, bubbleOf(turn.record));
    setChildren(this.element, [this.#first, this.#later]);
  }

  update({ mayReplace }) {
    const turn = this.#turn;
    this.#edit.hidden = !mayReplace;
    const later = turn.steering.all.filter(
      (each) => each.state !== "unread" || !this.#conversation.hasPassedOn(turn, each),
    );
    const labels = later.map((each) => labelOf(each, turn.isActive));
    const shown = JSON.stringify(later.map(({ text }, index) => [text, labels[index]]));
    if (shown === this.#shownLater) return;
    this.#shownLater = shown;
    setChildren(
      this.#later,
      later.map((each, index) => this.#laterOne(each, labels[index])),
    );
  }

  #laterOne({ text, files, state }, label) {
    const isLeft = state === "refused" || (state === "unread" && !this.#turn.isActive);
    const reuse = () => this.#actions.reuse({ task: text, files });
    return element(
      "div.sent",
      {},
      bubble(element("p", { dir: "auto" }, text.trim()), chips(files)),
      element(
        "p.hint",
        {},
        element("span", {}, label),
        isLeft ? button("button.quiet", "Put it in the box", reuse) : null,
      ),
    );
  }

  /** It stays open until the turn is replaced, so a refusal loses nothing. */
  #showEditor() {
    const { task, inputs, files } = this.#turn.steering.amended;
    const kept = new Set(files);
    const boxes = Object.entries(inputs ?? { task }).map(([name, value]) => {
      const ariaLabel = name === "task" ? "Edited text" : name;
      return [name, element("textarea", { ariaLabel, value, rows: 1, dir: "auto" })];
    });
    const chipOf = (file) => {
      const remove = button("button.quiet", "×", () => {
        kept.delete(file);
        remove.parentElement.remove();
        boxes[0]?.[1].focus();
      });
      return fileChip(file, Object.assign(remove, { ariaLabel: `Remove ${file.name}` }));
    };
    const cancel = () => {
      setChildren(this.element, [this.#first, this.#later]);
      this.#edit.focus();
    };
    const send = () => {
      const texts = Object.fromEntries(
        boxes.map(([name, box]) => [name, inputs ? box.value.trim() : box.value]),
      );
      this.#actions.edit(this.#turn, { ...(inputs ? { inputs: texts } : texts), files: [...kept] });
    };
    const form = element(
      "form.editor",
      { ariaLabel: "Edit", noValidate: true },
      ...boxes.map(([name, box]) => (name === "task" ? box : element("label", {}, name, box))),
      element("ul.files", {}, ...files.map(chipOf)),
      element(
        "div.actions",
        {},
        button("button.primary", "Send the edit", send),
        button("button", "Cancel", cancel),
      ),
    );
    onSubmit(form, send);
    form.addEventListener(
      "keydown",
      ({ key, isComposing }) => key === "Escape" && !isComposing && cancel(),
    );
    setChildren(this.element, [form, this.#later]);
    form.querySelector("textarea, button").focus();
  }
}

function labelOf({ state, readers = [] }, isActive) {
  if (state === "read") return [...readers].length ? `Read by ${listed(readers)}` : "Read";
  if (state === "refused") return "Refused";
  return isActive ? "Not read yet" : "Not read";
}

function bubbleOf({ task, inputs = {}, files }) {
  const { task: text = task, ...others } = inputs;
  const list = element("dl");
  for (const [name, value] of Object.entries(others)) {
    list.append(element("dt", {}, name), element("dd", { dir: "auto" }, value));
  }
  const isEmpty = !(text?.trim() || list.firstChild || files.length);
  const placeholder = text === null ? "The server has not kept this message." : "Run";
  return bubble(
    element("h2.unseen", {}, "Your message"),
    list,
    element("p", { dir: "auto" }, isEmpty ? placeholder : (text?.trim() ?? "")),
    chips(files),
  );
}
