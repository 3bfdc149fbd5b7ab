// What the reader said in a turn: its message, and any that they sent to its run.

import { element, setChildren } from "./dom.js";
import { editForm, isBeingEdited } from "./edit_view.js";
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
    this.#edit = iconButton("Edit", PENCIL, async () => {
      await turn.loadDetails(); // which has the messages that steered it
      this.#showEditor().querySelector("textarea, button").focus();
    });
    this.#edit.title = "Edit this message";
    this.#first = element("div.first", {}, this.#edit, bubbleOf(turn.record));
    setChildren(this.element, [this.#first, this.#later]);
    if (isBeingEdited(conversation, turn)) turn.loadDetails().then(() => this.#showEditor());
  }

  update({ mayReplace }) {
    const turn = this.#turn;
    this.#edit.hidden = !mayReplace;
    const later = this.#conversation.sentTo(turn);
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

  #showEditor() {
    const form = editForm(this.#conversation, this.#turn, {
      onSend: (message) => this.#actions.edit(this.#turn, message),
      onCancel: () => {
        setChildren(this.element, [this.#first, this.#later]);
        this.#edit.focus();
      },
    });
    setChildren(this.element, [form, this.#later]);
    return form;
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
