// A call that waits for a person: for approval, for a tool's result, or as a Flow's question.

import { element, onSubmit, setText } from "./dom.js";
import { causeOf, jsonObject } from "./server.js";
import { tabStorage } from "./storage.js";
import { button, notice } from "./widgets.js";
import { argumentsOf, count, unmasked } from "./words.js";

const NOBODY_MAY_ANSWER =
  "This server takes no answers. Start it with --approvals, or give its App a may_answer, and reload.";
const SOMEONE_ELSE = "Someone else must decide this. The run goes on here as soon as they have.";

export class QuestionView {
  #call;
  #key;
  #answer;
  #takesAnswers;
  #mayAnswer = null;
  #details;
  #controls = element("div");
  #misfit = notice("bad");
  #problem = Object.assign(notice("bad"), { role: "alert" });
  #submit = () => {};
  #isSending = false;

  /** `call` is as `pending` has it. `answer` is given the fields to send, as JSON texts. */
  constructor(call, { runId, takesAnswers, answer }) {
    const wish = call.on_client ? "waits for the result of" : "wants to run";
    const title = `${call.node_name} ${call.is_question ? "asks" : `${wish} ${call.tool}`}`;
    this.#call = call;
    this.#key = `answer ${runId} ${call.call_id}`;
    this.#answer = answer;
    this.#takesAnswers = takesAnswers;
    this.#details = detailsOf(call);
    this.element = element(
      "form.question",
      { ariaLabel: title, noValidate: true, tabIndex: -1 },
      element("h3", {}, title),
      this.#details,
      this.#controls,
      this.#misfit,
      this.#problem,
    );
    onSubmit(this.element, () => this.#submit());
  }

  update({ may_answer: mayAnswer = true, edit_error: misfit, isGone = false }) {
    this.element.inert = isGone;
    setText(this.#misfit, misfit ? `The last edit did not fit: ${misfit}` : "");
    if (mayAnswer === this.#mayAnswer) return;
    this.#mayAnswer = mayAnswer;
    const { on_client: isOnClient, is_question: isQuestion, editable } = this.#call;
    if (!mayAnswer) {
      this.#show(element("p.hint", {}, this.#takesAnswers ? SOMEONE_ELSE : NOBODY_MAY_ANSWER));
    } else if (isOnClient || isQuestion) {
      this.#showAnswerBox();
    } else if (editable && this.#typed.isEditing) {
      this.#showEditor();
    } else {
      this.#showVerdicts();
    }
  }

  #show(controls, submit = () => {}) {
    this.#controls.replaceChildren(controls);
    this.#submit = submit;
    this.#details.hidden = controls.matches(".editor");
    setText(this.#problem, "");
  }

  #showVerdicts() {
    const reason = element("input", { ariaLabel: "Reason", placeholder: "Reason, if you deny" });
    const deny = () => this.#send(() => ({ answer: JSON.stringify(reason.value.trim() || false) }));
    const edit = () => {
      this.#typed = { ...this.#typed, isEditing: true };
      this.#showEditor();
      this.#controls.querySelector("textarea").focus();
    };
    const controls = [
      button("button.primary", "Approve", () => this.#send(() => ({ answer: "true" }))),
      button("button", "Deny", deny),
      this.#call.editable ? button("button", "Edit arguments", edit) : null,
      this.#kept("reason", reason),
    ];
    // Enter in the reason's box denies, and never approves.
    this.#show(element("div.actions", {}, ...controls), deny);
  }

  #showEditor() {
    const { fields, read } = editorOf(this.#call.arguments);
    const approve = () => this.#send(() => ({ answer: "true", arguments: read() }));
    const cancel = () => {
      this.#typed = { reason: this.#typed.reason };
      this.#showVerdicts();
      this.element.focus();
    };
    const labels = fields.map(([name, box]) =>
      element("label", {}, name, this.#kept(`arg ${name}`, box)),
    );
    const buttons = [
      button("button.primary", "Approve as edited", approve),
      button("button", "Cancel", cancel),
    ];
    const actions = element("div.actions", {}, ...buttons);
    this.#show(element("div.editor", {}, ...labels, actions), approve);
  }

  #showAnswerBox() {
    const text = element("textarea", { ariaLabel: "Your answer", rows: 2, dir: "auto" });
    const isJson = element("input", { type: "checkbox" });
    const send = () =>
      this.#send(() => {
        const typed = text.value.trim();
        if (!typed) throw new Error("Type an answer first.");
        return { answer: isJson.checked ? checked("Your answer", typed) : JSON.stringify(typed) };
      });
    const controls = [
      this.#kept("text", text),
      button("button.primary", "Answer", send),
      element("label", {}, this.#kept("isJson", isJson, "checked"), "Send as JSON"),
    ];
    this.#show(element("div.actions", {}, ...controls), send);
  }

  // What has been typed lasts a reload.

  get #typed() {
    return JSON.parse(tabStorage.get(this.#key) || "{}");
  }

  set #typed(typed) {
    tabStorage.set(this.#key, typed && JSON.stringify(typed));
  }

  #kept(name, field, property = "value") {
    field[property] = this.#typed[name] ?? field[property];
    field.addEventListener("input", () => {
      this.#typed = { ...this.#typed, [name]: field[property] };
    });
    return field;
  }

  async #send(makeFields) {
    if (this.#isSending) return;
    let fields;
    try {
      fields = makeFields();
    } catch (error) {
      return setText(this.#problem, error.message);
    }
    this.#isSending = true;
    this.element.ariaBusy = "true";
    setText(this.#problem, "");
    try {
      await this.#answer(fields);
      this.#typed = null;
    } catch (error) {
      setText(this.#problem, `Your answer was not confirmed: ${causeOf(error)}.`);
    } finally {
      this.#isSending = false;
      this.element.ariaBusy = "false";
    }
  }
}

/** Returns `json` as it is, which keeps its digits. */
function checked(what, json) {
  try {
    JSON.parse(json);
  } catch (error) {
    throw new Error(`${what} must be JSON: ${error.message}`);
  }
  return json;
}

/** A box for each argument, in which a string needs no quotes, or else one for all the JSON. */
function editorOf(json) {
  const box = (value) => element("textarea", { rows: 1, dir: "auto", value, spellcheck: false });
  const all = argumentsOf(json);
  if (!all?.length) {
    const whole = box(json);
    return { fields: [["arguments", whole]], read: () => checked("The arguments", whole.value) };
  }
  const boxes = all.map(({ text }) => box(text));
  const untouched = boxes.map((each) => each.value); // a box changes line endings
  const jsonOf = ({ name, json: old, isString }, index) => {
    const { value } = boxes[index];
    if (value === untouched[index]) return [name, old];
    return [name, isString ? JSON.stringify(value) : checked(`"${name}"`, value)];
  };
  const fields = all.map(({ name }, index) => [unmasked(name), boxes[index]]);
  return { fields, read: () => jsonObject(all.map(jsonOf)) };
}

function detailsOf(call) {
  // An approver must see every digit, even where the browser cannot parse them all.
  const all = argumentsOf(call.arguments) ?? [{ name: "arguments", text: call.arguments }];
  const isPlain = call.is_question && all.length === 1; // an MCP server's has a schema too
  if (isPlain) return element("p.asked", { dir: "auto" }, unmasked(all[0].text));
  const list = element("dl");
  for (const { name, text } of all) {
    // A long one scrolls, and a phone shows no scrollbar.
    const isLong = text.length > 150 || text.split("\n", 6).length > 5;
    const length = isLong ? element("small", {}, count(text.length, "character")) : null;
    const value = element("dd", { dir: "auto" }, unmasked(text));
    list.append(element("dt", {}, unmasked(name), length), value);
  }
  return list;
}
