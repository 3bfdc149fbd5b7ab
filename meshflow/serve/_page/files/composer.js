// The form for the next message: its text, a Crew's inputs, and files.

import { byId, element, setChildren } from "./dom.js";
import { tabStorage } from "./storage.js";
import { button, fileChip } from "./widgets.js";
import { size, unmasked } from "./words.js";

export class Composer {
  #node = null;
  #fields = new Map();
  /** Each attached `File`, and its chip. */
  #files = new Map();
  #onProblem;

  constructor({ onSubmit, onEdit, onProblem }) {
    const form = byId("composer");
    this.#onProblem = onProblem;
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      onSubmit();
    });
    form.addEventListener("input", ({ target }) => {
      if (target.dataset.input) tabStorage.set(`draft ${target.dataset.input}`, target.value);
      onEdit();
    });
    // The second half of a double click would find the box empty.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.isComposing) return;
      event.preventDefault();
      onSubmit();
    });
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
  show(node) {
    const task = byId("task");
    this.#node = node;
    this.#fields.clear();
    byId("inputs").replaceChildren();
    for (const name of node.inputs ?? ["task"]) {
      const field = name === "task" ? task : element("textarea", { rows: 1, dir: "auto" });
      if (field !== task) byId("inputs").append(element("label", {}, name, field));
      field.dataset.input = name;
      field.value ||= tabStorage.get(`draft ${name}`);
      this.#fields.set(name, field);
    }
    task.hidden = !this.#fields.has("task");
    task.placeholder = `Message ${node.name}`;
    byId("send").textContent = task.hidden ? "Run" : "Send";
  }

  focus() {
    (byId("composer").querySelector("textarea:not([hidden])") ?? byId("send")).focus();
  }

  /** Calls `send` with the message, and empties the form unless that throws. */
  async submit(send) {
    const texts = [...this.#fields].map(([name, field]) => [name, field.value]);
    const attached = [...this.#files.keys()];
    const isCrew = this.#node.inputs !== null;
    const [blank] = texts.find(([, text]) => !text.trim()) ?? [];
    if (blank && (isCrew || !attached.length)) {
      this.#fields.get(blank).focus();
      throw new Error(blank === "task" ? "Type a message first." : `Fill in "${blank}" first.`);
    }
    const given = Object.fromEntries(
      texts.map(([name, text]) => [name, isCrew ? text.trim() : text]),
    );
    const files = await Promise.all(attached.map(read));
    await send(isCrew ? { inputs: given, files } : { task: given.task, files });
    // A Crew's other inputs stay, for another run with one of them changed.
    const task = this.#fields.get("task");
    if (!task) return;
    if (task.value.trim() === given.task.trim()) task.value = "";
    tabStorage.set("draft task", task.value);
    for (const file of attached) this.#detach(file);
  }

  #attach(files) {
    const limit = Math.floor((this.#node?.max_body_bytes ?? Number.POSITIVE_INFINITY) * 0.75);
    for (const file of files) {
      if (file.size > limit) {
        const name = unmasked(file.name);
        this.#onProblem(`${name} is ${size(file.size)}, and the server takes ${size(limit)}.`);
        continue;
      }
      const remove = button("button.quiet", "×", () => {
        this.#detach(file);
        this.focus();
      });
      remove.ariaLabel = `Remove ${file.name}`;
      this.#files.set(file, fileChip(file, remove));
    }
    setChildren(byId("attached"), [...this.#files.values()]);
  }

  #detach(file) {
    this.#files.get(file)?.remove();
    this.#files.delete(file);
  }
}

/** The server goes by the name's suffix where the browser knows no type. */
function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Error(`${unmasked(file.name)} cannot be read.`));
    reader.onload = () => {
      const data = reader.result.split(";base64,")[1] ?? "";
      const type = file.type || "application/octet-stream";
      resolve({ name: file.name, media_type: type, size: file.size, data });
    };
    reader.readAsDataURL(file);
  });
}
