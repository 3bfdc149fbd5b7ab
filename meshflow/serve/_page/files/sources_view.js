// The web pages that an answer rests on, each once, numbered in the order in which it cites them.

import { element, setChildren } from "./dom.js";
import { pageLink } from "./widgets.js";
import { unmasked } from "./words.js";

export class SourcesView {
  element = element("ol.sources", { ariaLabel: "Sources", hidden: true });
  #shown = "[]";

  update(citations) {
    const pages = new Map();
    for (const citation of citations) {
      if (!pages.has(citation.url)) pages.set(citation.url, citation);
    }
    const shown = JSON.stringify([...pages.keys()]);
    if (shown === this.#shown) return;
    this.#shown = shown;
    this.element.hidden = !pages.size;
    setChildren(this.element, [...pages.values()].map(itemFor));
  }
}

function itemFor(citation) {
  const quote = citation.quote ? element("q", { dir: "auto" }, unmasked(citation.quote)) : null;
  return element("li", {}, pageLink(citation), quote);
}
