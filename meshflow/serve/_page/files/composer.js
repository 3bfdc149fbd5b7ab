// The form for the next message: its text, a Crew's inputs, and files.

import { CrewInputs } from "./crew_inputs.js";
import { byId, element, onSubmit, setChildren, setText } from "./dom.js";
import { Draft } from "./draft.js";
import { button, fileChip } from "./widgets.js";
import { size } from "./words.js";

const NARROW = matchMedia("(max-width: 40rem), (max-height: 30rem)");

export class Composer {
  #node = null;
  #crew = null;
  #address = "";
  #drafts = new Map();
  #draft;
  #onEdit;

  constructor({ onSend, onEdit }) {
    const form = byId("composer");
    this.#onEdit = onEdit;
    onSubmit(form, onSend);
    form.addEventListener("input", ({ target }) => {
      if (target === byId("task")) this.#draft.text = target.value;
      onEdit();
    });
    // The second half of a double click would find the box empty.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    byId("attach").addEventListener("click", () => byId("picker").click());
    byId("picker").addEventListener("change", ({ target }) => {
      this.#attach(target.files);
      target.value = "";
    });
    form.addEventListener("paste", ({ clipboardData }) => {
      // A spreadsheet copies its cells as text, and also as a picture.
      if (!clipboardData.types.includes("text/plain")) this.#attach(clipboardData.files);
    });
    // Anywhere on the page, or the browser would open the file in the page's place.
    for (const type of ["dragover", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        this.#attach(event.dataTransfer.files);
      });
    }
  }

  /** A Crew gets a field for each of its inputs, and the message box only if it has `{task}`. */
  showNode(node) {
    const task = byId("task");
    this.#node = node;
    this.#crew = new CrewInputs(node);
    task.hidden = !(node.inputs?.includes("task") ?? true);
    task.placeholder = `Message ${node.name}`;
    byId("send").textContent = task.hidden ? "Run" : "Send";
    this.showDraftOf(this.#address, { carries: true });
  }

  /** With `carries`, what has been typed so far goes along. */
  showDraftOf(address, { carries = false } = {}) {
    const [before, draft] = [this.#draft, this.#draftOf(address)];
    // The reader may have begun to type before the scripts had loaded.
    if (!before && byId("task").value) draft.text = byId("task").value;
    if (carries && before !== draft) draft.absorb(before);
    this.#address = address;
    this.#draft = draft;
    if (this.#node) draft.fitInto(this.#node.max_body_bytes);
    this.#showText();
  }

  /** Puts a message that was not sent back into the draft at `address`. */
  takeBack(address, { task, inputs, files }) {
    this.#draftOf(address).prepend(task ?? inputs.task ?? "", files);
    if (inputs) this.#crew.takeBack(inputs);
    this.#showText();
  }

  focus() {
    const boxes = [...byId("composer").querySelectorAll("textarea")];
    (boxes.find((box) => box.checkVisibility()) ?? byId("send")).focus();
  }

  /** Calls `send` with the message, and with a function that takes that out of the form. */
  async submit(send) {
    const [draft, task] = [this.#draft, byId("task")];
    const text = draft.text;
    const isCrew = this.#node.inputs !== null;
    const fields = [...this.#crew.fields, ...(task.hidden ? [] : [["task", task]])];
    const [blank, field] = fields.find(([, each]) => !each.value.trim()) ?? [];
    if (blank && (isCrew || !draft.attachments.length)) {
      if (blank !== "task") byId("crew").open = true;
      field.focus();
      throw new Error(blank === "task" ? "Type a message first." : `Fill in "${blank}" first.`);
    }
    const inputs = Object.fromEntries(fields.map(([name, each]) => [name, each.value.trim()]));
    const { attachments, files } = await draft.read();
    await send(isCrew ? { inputs, files } : { task: text, files }, () => {
      // The reader may have gone on typing.
      if (draft.text.startsWith(text)) draft.text = draft.text.slice(text.length).trimStart();
      draft.detach(...attachments);
      this.#showText();
      if (NARROW.matches) byId("crew").open = false;
    });
  }

  /** The next user of the tab must not get another's. */
  #draftOf(address) {
    const name = `${this.#node?.conversation ?? ""} ${address}`;
    if (!this.#drafts.has(name)) this.#drafts.set(name, new Draft(name, () => this.#showFiles()));
    return this.#drafts.get(name);
  }

  #attach(files) {
    if (!files.length) return;
    this.#draft.attach(files);
    this.#onEdit();
  }

  #showText() {
    if (byId("task").value !== this.#draft.text) byId("task").value = this.#draft.text;
  }

  #showFiles() {
    const draft = this.#draft;
    const chips = draft.attachments.map((attachment) => {
      const { name, original, file } = attachment;
      const remove = button("button.quiet", "×", () => {
        draft.detach(attachment);
        this.#onEdit();
        this.focus();
      });
      remove.ariaLabel = `Remove ${name}`;
      const note =
        file === original ? null : element("small", {}, `scaled down from ${size(original.size)}`);
      return fileChip({ name, size: file?.size ?? null }, note, remove);
    });
    setChildren(byId("attached"), chips);
    setText(byId("file-problem"), draft.problem);
  }
}
