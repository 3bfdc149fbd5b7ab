// Small elements that several views share.

import { element, setData, setText } from "./dom.js";
import { size, toneAndLabelOf, unmasked } from "./words.js";

export const PENCIL = "M4 20l1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5";
export const BIN = "M4.5 7h15M9.5 7V4.5h5V7M6.5 7l1 13h9l1-13M10.5 11v5.5M13.5 11v5.5";

export function showStatus(target, status) {
  const [tone, label] = toneAndLabelOf(status);
  setText(target, label);
  setData(target, "tone", tone);
}

/** What an agent or a call has come to, as far as this page knows. */
export function statusOf(item, frame) {
  if (frame.waiting.has(item.id)) return frame.waiting.get(item.id);
  if (!["running", "paused"].includes(item.status)) return item.status;
  if (frame.unfinished) return frame.unfinished;
  const call = item.status === "running" && item.calls?.find(({ id }) => frame.waiting.has(id));
  return call ? frame.waiting.get(call.id) : item.status;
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
  // The second half of a double click would land on whatever has taken the button's place.
  made.addEventListener("click", (event) => event.detail > 1 || onClick());
  return made;
}

/** Its `label` is what a screen reader says, and `path` draws it. */
export function iconButton(label, path, onClick) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", path);
  svg.ariaHidden = "true";
  return Object.assign(button("button.quiet.icon", svg, onClick), { ariaLabel: label });
}

/** A stranger gave the address, so anything but a web or mail one stays text. */
export function makeLink(anchor, href) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return anchor;
  return Object.assign(anchor, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** A web page's title as a link, and its host, which the title cannot fake. */
export function pageLink({ url, title }) {
  const host = URL.canParse(url) ? new URL(url).host : "";
  const link = makeLink(element("a", {}, element("bdi", {}, unmasked(title || url))), url);
  return element("span", {}, link, " ", element("small", {}, host));
}

const hues = new Map();

/** Gives each name a colour of its own. Steps of the golden angle keep neighbours far apart. */
export function colour(target, name) {
  if (!hues.has(name)) hues.set(name, (265 + hues.size * 137.5) % 360);
  target.style.setProperty("--hue", hues.get(name));
}
