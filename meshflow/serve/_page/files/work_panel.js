// The work beneath an answer, which can be folded away: a timeline, state and the agents' cards.

import { element, setChildren, setText } from "./dom.js";
import { spanOf, TimelineView } from "./timeline_view.js";
import * as words from "./words.js";
import { renderCards } from "./work_view.js";

/** With more agents than this side by side, the timeline is what stays in view. */
const MOST_WATCHED = 4;

const CROWDED_ROW = `.row:has(> :nth-child(${MOST_WATCHED + 1}))`;
const EXPIRED = "The run has expired. This is what its thread has kept of the work.";

export class WorkPanel {
  #turn;
  #summary = element("span.figures");
  #hint = element("p.hint");
  #timeline = null;
  #states = element("div.states");
  #cards = element("div.cards");
  #runId = element("p.run-id");
  #isToggledByHand = false;

  /** `onChange` asks for an `update`. */
  constructor(turn, onChange) {
    const summary = element("summary", {}, element("b", {}, "Work"), this.#summary);
    this.#turn = turn;
    this.element = element("details.work", {}, summary);
    summary.addEventListener("click", () => {
      this.#isToggledByHand = true;
      turn.loadDetails();
    });
    this.element.addEventListener("toggle", onChange);
  }

  update({ now, isLive }) {
    const { work, waiting, status, isActive, isSummary, isHeld, record } = this.#turn;
    const span = spanOf(work, isActive ? Math.max(now, work.time) : work.time);
    this.element.hidden = !record.runId || isHeld;
    setText(this.#summary, summaryOf(work, span));
    if (!this.#isToggledByHand) this.element.open = isLive && hasMoreThanItsAnswer(work);
    if (!this.element.open) return;
    if (!this.#timeline) {
      this.#timeline = new TimelineView();
      this.element.append(
        this.#hint,
        this.#timeline.element,
        this.#states,
        this.#cards,
        this.#runId,
      );
    }
    const frame = {
      liveAnswer: work.liveAnswer,
      waiting: new Map(
        waiting.map((call) => [call.call_id, call.may_answer ? "waiting" : "undecided"]),
      ),
      unfinished: isActive ? null : status,
    };
    setText(
      this.#hint,
      work.isFromTranscript ? EXPIRED : isSummary ? "The work has not been loaded yet." : "",
    );
    setText(this.#runId, `Run ${record.runId}`);
    this.#timeline.update(work, span, frame);
    this.#updateStates(work.states);
    setChildren(this.#cards, [renderCards(work, frame)]);
  }

  /** The element in which agents are at work, or `null` if the panel is folded. */
  get focalPoint() {
    if (!(this.element.open && this.#timeline)) return null;
    const cards = [...this.#cards.querySelectorAll(".agent")];
    const latest = cards.findLast((card) => card.dataset.status === "running") ?? cards.at(-1);
    if (latest?.closest(CROWDED_ROW)) return this.#timeline.element;
    // The whole row, or the view would hop from one card to another as they end.
    return latest?.closest(".row:has(> :nth-child(2))") ?? latest ?? this.element;
  }

  #updateStates(states) {
    for (const [index, [name, json]] of [...states].entries()) {
      const panel =
        this.#states.children[index] ??
        this.#states.appendChild(element("section", {}, element("p.caption"), element("pre")));
      panel.ariaLabel = `State of ${name}`;
      setText(panel.firstChild, panel.ariaLabel);
      setText(panel.lastChild, json);
    }
  }
}

function summaryOf({ agents, calls, done }, { start, end }) {
  const names = new Set([...agents.values()].map((agent) => agent.name));
  const usage = done?.metadata.tokens ? done.metadata : null;
  const toolCalls = [...calls.values()].filter((call) => !call.isQuestion).length;
  return words.joined(
    names.size && words.count(names.size, "agent"),
    toolCalls && words.count(toolCalls, "tool call"),
    end > start && words.duration(end - start),
    usage && `${words.tokens(usage)} (${words.tokensInAndOut(usage)})`,
    usage && words.cost(usage.cost_usd),
  );
}

function hasMoreThanItsAnswer({ agents, calls, states, liveAnswer }) {
  if (agents.size > 1 || calls.size || states.size) return true;
  return [...agents.values()].some((agent) => agent.parts.some((part) => part !== liveAnswer));
}
