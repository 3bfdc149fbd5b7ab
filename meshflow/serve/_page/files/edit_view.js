// The form that edits a turn's message. The tab keeps what is typed there through a reload.

import { element, onSubmit } from "./dom.js";
import { tabStorage } from "./storage.js";
import { button, fileChip } from "./widgets.js";

/** For each turn that is being edited, by its run's id: the `texts`, and the `removed` files. */
const editsIn = ({ address }) => JSON.parse(tabStorage.get(`edits ${address}`) || "{}");

function keep(conversation, runId, edit) {
  const json = JSON.stringify({ ...editsIn(conversation), [runId]: edit });
  tabStorage.set(`edits ${conversation.address}`, json === "{}" ? "" : json);
}

export const isBeingEdited = (conversation, turn) => turn.record.runId in editsIn(conversation);

/** Forgets the edits of turns that have gone. Returns the messages of those that were not sent. */
export function takeOrphanedEdits(conversation) {
  const records = conversation.turns.map((turn) => turn.record);
  return Object.entries(editsIn(conversation)).flatMap(([runId, { texts }]) => {
    if (records.some((record) => record.runId === runId)) return [];
    keep(conversation, runId, undefined);
    const isSent = ({ task, inputs = { task } }) =>
      Object.entries(texts).every(([name, text]) => inputs[name]?.trim() === text.trim());
    return records.some(isSent) ? [] : [{ inputs: texts, files: [] }];
  });
}

/** It stays open until the turn is replaced, so a refusal loses nothing. */
export function editForm(conversation, turn, { onSend, onCancel }) {
  const { runId } = turn.record;
  const { task, inputs, files } = conversation.amended(turn);
  const { texts = inputs ?? { task }, removed = [] } = editsIn(conversation)[runId] ?? {};
  const boxes = Object.entries(texts).map(([name, value]) => {
    const ariaLabel = name === "task" ? "Edited text" : name;
    return [name, element("textarea", { ariaLabel, value, rows: 1, dir: "auto" })];
  });
  const typed = () =>
    Object.fromEntries(boxes.map(([name, { value }]) => [name, inputs ? value.trim() : value]));
  const save = () => keep(conversation, runId, { texts: typed(), removed });
  const chipOf = (file, index) => {
    const remove = button("button.quiet", "×", () => {
      removed.push(index);
      save();
      remove.parentElement.remove();
      boxes[0]?.[1].focus();
    });
    remove.ariaLabel = `Remove ${file.name}`;
    return removed.includes(index) ? null : fileChip(file, remove);
  };
  const send = () => {
    const kept = files.filter((_, index) => !removed.includes(index));
    onSend({ ...(inputs ? { inputs: typed() } : typed()), files: kept });
  };
  const cancel = () => {
    keep(conversation, runId, undefined);
    onCancel();
  };
  const buttons = [
    button("button.primary", "Send the edit", send),
    button("button", "Cancel", cancel),
  ];
  const form = element(
    "form.editor",
    { ariaLabel: "Edit", noValidate: true },
    ...boxes.map(([name, box]) => (name === "task" ? box : element("label", {}, name, box))),
    element("ul.files", {}, ...files.map(chipOf)),
    element("div.actions", {}, ...buttons),
  );
  onSubmit(form, send);
  form.addEventListener("input", save);
  form.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) cancel();
  });
  return form;
}
