// The cards of tool calls: one that is being written, one that was made, and a provider's search.

import { element, GrowingText, setData, setText } from "./dom.js";
import { fileChip, pageLink, showStatus, statusOf } from "./widgets.js";
import { unmasked } from "./words.js";

function card(name, tag, status, ...body) {
  const title = element("span", {}, element("code", {}, name), " ", element("small", {}, tag));
  const header = element("header", {}, title, status);
  return element("div.call", { role: "group", ariaLabel: name, tabIndex: -1 }, header, ...body);
}

export function draftView(draft) {
  const [status, text] = [element("span.status"), new GrowingText("div.arguments")];
  let length = 0;
  let shown = "";
  return {
    element: card(draft.name, "", status, element("div.scroller", {}, text.element)),
    update({ unfinished }) {
      shown += unmasked(draft.text.slice(length));
      length = draft.text.length;
      text.update(shown);
      showStatus(status, unfinished ?? "writing");
    },
  };
}

export class CallView {
  #call;
  #status = element("span.status");
  #outcome = element("p.outcome", { dir: "auto" });
  #files = element("ul.files");
  #arguments = element("p.arguments");
  #shown;
  #isFinal = false;

  constructor(call) {
    const hasArguments = call.arguments.trim() !== "{}" || call.needsApproval;
    const name = call.isSearch ? "Web search" : call.name;
    const tag = call.isBackground ? "in the background" : "";
    const body = [hasArguments ? this.#arguments : null, this.#outcome, this.#files];
    this.#call = call;
    this.element = card(name, tag, this.#status, ...body);
  }

  update(frame) {
    const call = this.#call;
    const { hasResult, progress, result, files } = call;
    const shown = statusOf(call, frame);
    if (this.#isFinal) return;
    this.#isFinal = hasResult;
    setData(this.element, "status", shown);
    showStatus(this.#status, shown);
    if (this.#shown !== call.arguments) {
      this.#shown = call.arguments; // an approver may have edited them
      setText(this.#arguments, unmasked((call.isSearch && queriesIn(this.#shown)) || this.#shown));
    }
    const pages = call.isSearch && hasResult ? pagesIn(result) : null;
    if (pages) this.#outcome.replaceWith(pages);
    else setText(this.#outcome, hasResult ? result : progress);
    if (files.length) this.#files.replaceChildren(...files.map((file) => fileChip(file)));
  }
}

// Middleware may have changed a search's texts, which are then shown as they are.

function queriesIn(json) {
  try {
    const { queries } = JSON.parse(json);
    return queries.map((query) => `“${query}”`).join(", ") || "The provider gave no query.";
  } catch {
    return null;
  }
}

function pagesIn(json) {
  try {
    const items = JSON.parse(json).map((page) => element("li", {}, pageLink(page)));
    return element("ul.pages", { ariaLabel: "Pages found" }, ...items);
  } catch {
    return null;
  }
}
