// The list of conversations. It is one stop for Tab, and the arrow keys move within it.

import { linkTo } from "./address.js";
import { byId, element, KeyedViews, setChildren, setText } from "./dom.js";
import { BIN, iconButton, PENCIL } from "./widgets.js";
import { ago, unmasked } from "./words.js";

const MARKS = { running: ["live", "At work"], paused: ["warn", "Waiting"] };
const FEWEST_TO_SEARCH = 8;

export const titleOf = (entry) =>
  /[^\p{C}\p{Z}]/u.test(entry.title) ? unmasked(entry.title) : "Untitled";

class RowView {
  #entry = null;
  #actions;
  #title = element("bdi.title");
  #mark = element("span.status");
  #time = element("time");
  #buttons = null;
  #shown = "";

  constructor({ address }, actions) {
    const about = element("span.about", {}, this.#mark, " ", this.#time);
    this.#actions = actions;
    this.link = element("a", { href: linkTo(address) }, this.#title, " ", about);
    this.element = element("li", {}, this.link);
    // A thousand rows open sooner without their buttons.
    for (const type of ["pointerenter", "focusin", "contentvisibilityautostatechange"]) {
      this.element.addEventListener(type, ({ skipped }) => skipped || this.#addButtons());
    }
  }

  update(entry, { now, current, tabStop }) {
    const [tone, mark] = MARKS[entry.status] ?? [];
    const [when, isCurrent] = [ago(entry.updated, now), entry.address === current];
    const shown = JSON.stringify([entry.title, mark, when, isCurrent, entry.address === tabStop]);
    this.#entry = entry;
    if (shown === this.#shown) return;
    this.#shown = shown;
    setText(this.#title, titleOf(entry));
    setText(this.#time, when);
    setText(this.#mark, mark ?? "");
    this.#mark.hidden = !mark;
    this.#mark.dataset.tone = tone ?? "";
    this.link.title = titleOf(entry);
    this.link.ariaCurrent = isCurrent ? "page" : null;
    this.link.tabIndex = entry.address === tabStop ? 0 : -1;
    if (isCurrent) this.#addButtons();
    this.#labelButtons();
  }

  #addButtons() {
    if (this.#buttons) return;
    this.#buttons = {
      Rename: iconButton("", PENCIL, async () => {
        await this.#actions.rename(this.#entry);
        this.link.focus(); // since the button is hidden once the pointer has left its row
      }),
      Delete: iconButton("", BIN, () => this.#actions.delete(this.#entry)),
    };
    this.element.append(...Object.values(this.#buttons));
    this.#labelButtons();
  }

  #labelButtons() {
    for (const [verb, button] of Object.entries(this.#buttons ?? {})) {
      const ariaLabel = `${verb} ${titleOf(this.#entry)}`;
      Object.assign(button, { ariaLabel, title: verb, tabIndex: this.link.tabIndex });
    }
  }
}

export class ListView {
  #rows;
  #views = [];
  #shown = [];
  #focused = null;
  #last = [];

  /** `actions` has `rename(entry)`, `delete(entry)` and `loadMore()`. */
  constructor(actions) {
    const list = byId("conversations");
    this.#rows = new KeyedViews(
      (entry) => entry.address,
      (entry) => new RowView(entry, actions),
    );
    byId("more").addEventListener("click", actions.loadMore);
    byId("search").addEventListener("input", () => this.#repaint());
    list.addEventListener("keydown", (event) => this.#onKey(event));
    list.addEventListener("click", ({ target }) => target.closest("a") && closeDrawer());
  }

  paint(workspace, current) {
    const { catalog, server } = workspace;
    const sought = byId("search").value.trim().toLowerCase();
    const state = [workspace, current, catalog.entries, sought, this.#focused];
    if (state.every((part, index) => part === this.#last[index]) && !this.#isOld(server.now))
      return;
    this.#last = [...state, server.now];
    const shown = catalog.entries.filter(({ title }) => title.toLowerCase().includes(sought));
    const has = (address) => shown.some((entry) => entry.address === address);
    const tabStop = [this.#focused, current].find(has) ?? shown[0]?.address;
    this.#shown = shown;
    this.#views = this.#rows.update(shown, { now: server.now, current, tabStop });
    const focused = document.activeElement;
    setChildren(
      byId("conversations"),
      this.#views.map((view) => view.element),
    );
    // A row that has moved has lost the focus.
    if (focused !== document.activeElement && focused.isConnected) focused.focus();
    byId("search").hidden = !sought && catalog.entries.length < FEWEST_TO_SEARCH;
    byId("more").hidden = !catalog.hasMore;
    const absence = sought ? "No title has that." : "No conversations yet.";
    setText(byId("no-conversations"), shown.length || !catalog.isLoaded ? "" : absence);
  }

  #isOld(now) {
    return now - this.#last.at(-1) > 20;
  }

  #repaint() {
    this.paint(this.#last[0], this.#last[1]);
  }

  #onKey(event) {
    const index = this.#views.findIndex((view) => view.element.contains(event.target));
    const moves = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      Home: 0,
      End: this.#views.length - 1,
    };
    const next = moves[event.key];
    if (!this.#views[next]) return;
    event.preventDefault();
    this.#focused = this.#shown[next].address;
    this.#views[next].link.focus();
    this.#repaint();
  }
}

/** On a narrow screen the list lies over the page. */
export function closeDrawer() {
  if (byId("side").matches(":popover-open")) byId("side").hidePopover();
}
