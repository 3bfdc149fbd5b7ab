// When each agent and tool ran, and what it used.

import { element, memoize, setChildren, setData, setText } from "./dom.js";
import { button, colour, statusOf } from "./widgets.js";
import * as words from "./words.js";
import { cardOf } from "./work_view.js";

const HEADINGS = ["Agent or tool", "When it ran", "Time", "Tokens", "Cost"];

/** Rows in the tree's order. Namesakes share one if they do not overlap, as in a chat. */
function rowsOf(root) {
  const top = { children: [], byName: new Map(), depth: -1 };
  const visit = (item, parent) => {
    if (item.type === "group") {
      for (const member of item.rows.flat()) visit(member, parent);
    } else if (item.type === "agent" || item.type === "call") {
      const key = `${item.type} ${item.name}`;
      let row = parent.byName.get(key);
      if (!(row?.items.at(-1).end <= item.start)) {
        row = { items: [], children: [], byName: new Map(), depth: parent.depth + 1 };
        parent.byName.set(key, row);
        parent.children.push(row);
      }
      row.items.push(item);
      for (const part of partsOf(item)) visit(part, row);
    }
  };
  const flattened = (row) => row.children.flatMap((child) => [child, ...flattened(child)]);
  visit(root, top);
  return flattened(top);
}

/** Without the call of a node that is used as a tool, which has rows of its own. */
function partsOf({ parts = [] }) {
  const helpers = new Set(parts.flatMap((part) => part.rows?.flat() ?? []).map(({ name }) => name));
  return parts.filter((part) => !(part.type === "call" && helpers.has(part.name)));
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

class RowView {
  #latest;
  #bars = element("div.bars");
  #figures = [element("td"), element("td"), element("td")];
  #barOf = memoize(() => element("span.bar"));

  constructor(first) {
    const name = button("button", first.name, () => {
      cardOf(this.#latest).scrollIntoView({ block: "center" });
      cardOf(this.#latest).focus({ preventScroll: true });
    });
    name.title = first.name;
    const cells = [element("th", { scope: "row" }, name), element("td", {}, this.#bars)];
    this.element = element(`tr.of-${first.type}`, {}, ...cells, ...this.#figures);
    colour(this.element, first.caller ?? first.name);
  }

  update({ items, depth }, { start, end }, frame) {
    const endOf = (item) => Math.max(Math.min(item.end, end), item.start);
    const percent = (seconds) => `${((100 * seconds) / (end - start || 1)).toFixed(2)}%`;
    const bars = items.map((item) => {
      const bar = this.#barOf(item);
      bar.style.left = percent(item.start - start);
      bar.style.width = percent(endOf(item) - item.start);
      setData(bar, "status", statusOf(item, frame));
      return bar;
    });
    const usages = items.map((item) => item.usage).filter((usage) => usage?.tokens !== undefined);
    const tokens = sum(usages.map((usage) => usage.tokens)).toLocaleString("en");
    const isPriced = (usage) => usage.cost_usd !== null;
    const hasCost = usages.some(isPriced) && usages.every((each) => isPriced(each) || !each.tokens);
    const figures = [
      words.duration(sum(items.map((item) => endOf(item) - item.start))),
      usages.length ? `${usages.some((usage) => usage.estimated) ? "~" : ""}${tokens}` : "",
      hasCost ? words.cost(sum(usages.map((usage) => usage.cost_usd ?? 0))) : "",
    ];
    this.#latest = items.at(-1);
    this.element.style.setProperty("--depth", depth);
    setChildren(this.#bars, bars);
    for (const [index, text] of figures.entries()) setText(this.#figures[index], text);
  }
}

/** From the first start to the last end, which is `now` while something is at work. */
export function spanOf(work, now) {
  const items = [...work.agents.values(), ...work.calls.values()];
  const start = items.reduce((first, item) => Math.min(first, item.start), now);
  const endOf = (item) => (Number.isFinite(item.end) ? item.end : now);
  return { start, end: items.reduce((last, item) => Math.max(last, endOf(item)), start) };
}

export class TimelineView {
  #body = element("tbody");
  #rowOf = memoize((first) => new RowView(first));

  constructor() {
    const headings = HEADINGS.map((text) => element("th", { scope: "col" }, text));
    const head = element("thead", {}, element("tr", {}, ...headings));
    this.element = element("table.timeline", { ariaLabel: "Timeline" }, head, this.#body);
  }

  update(work, span, frame) {
    const rows = rowsOf(work.root).map((row) => {
      const view = this.#rowOf(row.items[0]);
      view.update(row, span, frame);
      return view.element;
    });
    setChildren(this.#body, rows);
    this.element.hidden = !rows.length || work.isFromTranscript;
    const isPriced = [...work.agents.values()].some((agent) => agent.usage?.cost_usd);
    this.element.classList.toggle("unpriced", !isPriced);
  }
}
