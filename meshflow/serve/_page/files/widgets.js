// Small elements that several views share.

import { element, setData, setText } from "./dom.js";
import { size, toneAndLabelOf, unmasked } from "./words.js";

export function showStatus(target, status) {
  const [tone, label] = toneAndLabelOf(status);
  setText(target, label);
  setData(target, "tone", tone);
}

export function notice(tone, text = "") {
  const made = element("p.notice", {}, text);
  made.dataset.tone = tone;
  return made;
}

export function fileChip({ name, size: bytes }, ...more) {
  const label = element("bdi", {}, unmasked(name || "unnamed"));
  const note = bytes === null ? null : element("small", {}, size(bytes));
  return element("li", {}, label, note, ...more);
}

export function button(selector, label, onClick) {
  const made = element(selector, { type: "button" }, label);
  made.addEventListener("click", onClick);
  return made;
}

const hues = new Map();

/** Gives each name a colour of its own. Steps of the golden angle keep neighbours far apart. */
export function colour(target, name) {
  if (!hues.has(name)) hues.set(name, (265 + hues.size * 137.5) % 360);
  target.style.setProperty("--hue", hues.get(name));
}
