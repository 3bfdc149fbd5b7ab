// The cards of a run's agents, laid out in the shape of its team.
//
// A view has an `element`, and an `update` that is called in each frame of a live run. That takes
// the `frame`: the `liveAnswer`, the statuses of the calls that are `waiting`, by id, and that of
// whatever is `unfinished` if the page no longer follows the run.

import { CallView, draftView } from "./call_view.js";
import { element, GrowingText, memoize, setChildren, setData, setText } from "./dom.js";
import { colour, showStatus, statusOf } from "./widgets.js";
import * as words from "./words.js";

const WRITERS_PER_FRAME = 6;

const CAPTIONS = {
  "parallel team": "In parallel",
  "race team": "Race",
  "sequential team": "In sequence",
  "route team": "Routed",
  "hierarchical team": "Led",
  "handoff team": "Handoffs",
  "sequential crew": "Crew",
  "parallel crew": "Crew",
  chat: "Chat",
  flow: "Flow",
  helpers: "Helpers",
};

function rendered(item, frame) {
  const view = viewOf(item);
  view.update?.(frame);
  return view.element;
}

export const renderCards = (work, frame) => rendered(work.root, frame);

export const cardOf = (item) => viewOf(item).element;

class GroupView {
  #group;
  #caption;
  #frames = 0;
  #rowOf = memoize(() => element("div.row"));
  #handoffAfter = memoize(() => element("p.handoff"));

  constructor(group) {
    // A name with a plus in it was made from the members' names, which are shown anyway.
    const name = group.name.includes("+") ? "" : group.name;
    this.#group = group;
    this.#caption = element("p.caption", {}, words.joined(CAPTIONS[group.kind], name));
    this.element = element("div.group", { role: "group", ariaLabel: this.#caption.textContent });
  }

  update(frame) {
    const { rows, kind } = this.#group;
    // Helpers that are one team need no caption above that team's own.
    const isWrapper = kind === "helpers" && rows.length === 1 && rows[0].every((m) => m.rows);
    const children = [this.#caption];
    this.#frames++;
    for (const [index, members] of rows.entries()) {
      const row = this.#rowOf(members);
      setChildren(row, this.#cardsOf(members, frame));
      children.push(row);
      const next = rows[index + 1]?.[0];
      if (members[0].status === "handoff" && next) {
        setText(this.#handoffAfter(members), `${members[0].name} hands off to ${next.name}`);
        children.push(this.#handoffAfter(members));
      }
    }
    this.element.classList.toggle("bare", isWrapper || kind === "column");
    setChildren(this.element, children);
  }

  /** Laying out text is the dearest part of a frame, so the writers in a long row take turns. */
  #cardsOf(members, frame) {
    const period = Math.ceil(members.length / WRITERS_PER_FRAME);
    return members.map((member, index) => {
      const wasAndIsRunning = [cardOf(member).dataset.status, statusOf(member, frame)].every(
        (status) => status === "running",
      );
      const mayWait = wasAndIsRunning && (index + this.#frames) % period !== 0;
      return mayWait ? cardOf(member) : rendered(member, frame);
    });
  }
}

class AgentView {
  #agent;
  #status = element("span.status");
  #body = element("div.parts");
  #pointer = element("p.hint");
  #note = element("p.notice");
  #usage = element("footer");

  constructor(agent) {
    const { name, description } = agent;
    this.#agent = agent;
    this.element = element(
      "article.agent",
      { ariaLabel: name, tabIndex: -1 },
      element("header", {}, element("h3", { dir: "auto" }, name), this.#status),
      description ? element("p.description", { dir: "auto" }, description) : null,
      this.#body,
      this.#usage,
    );
    colour(this.element, name);
  }

  update(frame) {
    const { parts, error, finishReason, usage, start, end } = this.#agent;
    const status = statusOf(this.#agent, frame);
    const shortfall = words.shortfall(finishReason);
    setData(this.element, "status", status);
    showStatus(this.#status, status);
    setText(this.#pointer, pointerFor(status));
    setText(this.#note, error || (shortfall && `The reply ${shortfall}.`));
    setData(this.#note, "tone", error ? "bad" : "warn");
    const shown = parts.map((part) =>
      part === frame.liveAnswer ? this.#pointer : rendered(part, frame),
    );
    setChildren(this.#body, [...shown, this.#note]);
    if (usage?.tokens !== undefined && !this.#usage.textContent) {
      const figures = [
        words.duration(end - start),
        words.tokens(usage),
        words.cost(usage.cost_usd),
      ];
      this.#usage.textContent = words.joined(...figures);
      this.#usage.title = words.tokensInAndOut(usage);
    }
  }
}

function pointerFor(status) {
  if (status === "running") return "Writing the answer, above.";
  return status === "completed" ? "Wrote the answer, above." : "Its text so far is above.";
}

/** With a `summary`, it can be folded away. */
function textView(part, summary = null) {
  const text = new GrowingText(`div.${part.type}`);
  const scroller = element("div.scroller", {}, text.element);
  const folded = () =>
    element(
      "details",
      { open: part.type === "reasoning" },
      element("summary", {}, summary),
      scroller,
    );
  return { element: summary ? folded() : scroller, update: () => text.update(part.text) };
}

function noteView(title, reason) {
  return { element: element("p.retry", {}, reason ? `${title}: ${reason}` : title) };
}

const VIEWS = {
  group: (group) => new GroupView(group),
  agent: (agent) => new AgentView(agent),
  call: (call) => new CallView(call),
  draft: draftView,
  message: ({ text }) => ({ element: element("p.hint.read", { dir: "auto" }, `Read: ${text}`) }),
  text: (part) => textView(part),
  reasoning: (part) => textView(part, "Reasoning"),
  withdrawn: (part) => textView(part, "Reply taken back"),
  reset: (part) => noteView("Retry", part.reason),
  retry: (part) => noteView("Retry after a failed request", part.reason),
};

const viewOf = memoize((item) => VIEWS[item.type](item));
