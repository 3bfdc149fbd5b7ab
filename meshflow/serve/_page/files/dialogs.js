// Modal dialogs. The browser keeps the focus in one, closes it on Escape, and gives the focus back.

import { element, onSubmit, setText } from "./dom.js";
import { button, notice } from "./widgets.js";

/** Returns the dialog, which removes itself once it is closed. */
export function openDialog(selector, title, ...children) {
  const dialog = element(selector, { ariaLabel: title }, element("h2", {}, title), ...children);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Asks before something is done, and returns whether it was. The dialog stays open until `act`
 * returns, and shows the sentence that it throws. With a `value`, `act` is given what was typed.
 */
export function ask({ title, texts = [], verb, isDrastic = false, label, value, act = () => {} }) {
  const field = label
    ? element("input", { ariaLabel: label, value, maxLength: 200, dir: "auto" })
    : null;
  const problem = Object.assign(notice("bad"), { role: "alert" });
  const submit = async () => {
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      await act(field?.value);
      dialog.close("done");
    } catch (error) {
      setText(problem, error.message);
    } finally {
      form.ariaBusy = "false";
    }
  };
  const cancel = button("button", "Cancel", () => dialog.close());
  const confirm = button(isDrastic ? "button.primary.drastic" : "button.primary", verb, submit);
  const form = element(
    "form",
    { noValidate: true },
    ...texts.map((text) => element("p", { dir: "auto" }, text)),
    field,
    problem,
    element("div.actions", {}, cancel, confirm),
  );
  onSubmit(form, submit);
  const dialog = openDialog("dialog", title, form);
  dialog.ariaDescription = texts.join(" ");
  (field ?? cancel).focus();
  field?.select();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "done"));
  });
}
