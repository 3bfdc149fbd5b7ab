// A call that waits for a person: for approval, for a tool's result, or as a Flow's question.

import { element, setText } from "./dom.js";
import { causeOf } from "./server.js";
import { notice } from "./widgets.js";
import { argumentsOf, count } from "./words.js";

const NOBODY_MAY_ANSWER =
  "This server takes no answers. Start it with --approvals, or give its App a may_answer, and reload.";

export class QuestionView {
  #problem = Object.assign(notice("bad"), { role: "alert" });
  #isSending = false;
  #answer;

  /** `answer` is given the JSON to send, and is `null` if the server takes none. */
  constructor(call, answer) {
    const wish = call.isOnClient ? "waits for the result of" : "wants to run";
    const title = call.isQuestion ? `${call.caller} asks` : `${call.caller} ${wish} ${call.name}`;
    this.#answer = answer;
    this.element = element(
      "form.question",
      { ariaLabel: title, noValidate: true, tabIndex: -1 },
      element("h3", {}, title),
      detailsOf(call),
    );
    this.element.addEventListener("submit", (event) => event.preventDefault());
    if (!answer) this.element.append(element("p.hint", {}, NOBODY_MAY_ANSWER));
    else this.element.append(call.needsApproval ? this.#verdictButtons() : this.#answerBox());
    this.element.append(this.#problem);
  }

  #verdictButtons() {
    const reason = element("input", { ariaLabel: "Reason", placeholder: "Reason, if you deny" });
    const approve = this.#button("Approve", "button", () => "true");
    // Enter in the reason's box presses the first submit button, which must not be Approve.
    const deny = this.#button("Deny", "submit", () => JSON.stringify(reason.value.trim() || false));
    approve.classList.add("primary");
    return element("div.actions", {}, approve, deny, reason);
  }

  #answerBox() {
    const text = element("textarea", { ariaLabel: "Your answer", rows: 2, dir: "auto" });
    const isJson = element("input", { type: "checkbox" });
    const send = this.#button("Answer", "submit", () => {
      const typed = text.value.trim();
      if (!typed) throw new Error("Type an answer first.");
      if (!isJson.checked) return JSON.stringify(typed);
      JSON.parse(typed);
      return typed;
    });
    send.classList.add("primary");
    text.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send.click();
    });
    return element("div.actions", {}, text, send, element("label", {}, isJson, "Send as JSON"));
  }

  #button(label, type, makeJson) {
    const button = element("button", { type }, label);
    button.addEventListener("click", (event) => {
      // The second half of a double click would land on the next call, once this one has gone.
      if (event.detail > 1) return;
      try {
        this.#send(makeJson());
      } catch (error) {
        setText(this.#problem, error.message);
      }
    });
    return button;
  }

  async #send(json) {
    if (this.#isSending) return;
    this.#isSending = true;
    this.element.ariaBusy = "true";
    setText(this.#problem, "");
    try {
      await this.#answer(json);
    } catch (error) {
      setText(this.#problem, `Your answer was not confirmed: ${causeOf(error)}.`);
    } finally {
      this.#isSending = false;
      this.element.ariaBusy = "false";
    }
  }
}

function detailsOf(call) {
  const entries = argumentsOf(call.arguments);
  const isPlain = call.isQuestion && entries.length === 1; // an MCP server's has a schema too
  if (isPlain) return element("p.asked", { dir: "auto" }, entries[0][1]);
  const list = element("dl");
  for (const [name, text] of entries) {
    // A long one scrolls, and a phone shows no scrollbar.
    const isLong = text.length > 150 || text.split("\n", 6).length > 5;
    const length = isLong ? element("small", {}, count(text.length, "character")) : null;
    list.append(element("dt", {}, name, length), element("dd", { dir: "auto" }, text));
  }
  return list;
}
