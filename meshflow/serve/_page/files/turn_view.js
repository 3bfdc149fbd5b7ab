// One turn: the message, its answer, whatever waits for a person, and beneath those the work.

import { AnswerView } from "./answer_view.js";
import { fileChip } from "./composer.js";
import { element, memoize, setChildren, setText } from "./dom.js";
import { noticesOf } from "./notices.js";
import { QuestionView } from "./question_view.js";
import { spanOf, TimelineView } from "./timeline_view.js";
import * as words from "./words.js";
import { renderCards } from "./work_view.js";

/** With more agents than this side by side, the timeline is what stays in view. */
const MOST_WATCHED = 4;

export class TurnView {
  #turn;
  #answer = new AnswerView();
  #notices = element("div.notices");
  #shownNotices = "";
  #questions = element("div.questions");
  #questionOf;
  #status = element("span.status");
  #reconnect = element("button.quiet", { type: "button" }, "Reconnect");
  #reply;
  #summary = element("span.figures");
  #timeline = new TimelineView();
  #states = element("div.states");
  #cards = element("div.cards");
  #work;
  #isToggledByHand = false;

  /** `onChange` asks for an `update`. `onAnswered` is called once a call has its answer. */
  constructor(turn, node, { onChange, onAnswered }) {
    this.#turn = turn;
    this.#questionOf = memoize((call) => {
      const answer = (json) => turn.answer(call, json).then(onAnswered);
      return new QuestionView(call, node.takes_answers ? answer : null).element;
    });
    this.#reconnect.addEventListener("click", () => turn.follow());
    const actions = [this.#status, this.#answer.copyButton, this.#reconnect];
    this.#reply = element(
      "div.reply",
      {},
      this.#answer.element,
      this.#notices,
      this.#questions,
      element("div.reply-actions", {}, ...actions),
    );
    const summary = element("summary", {}, element("b", {}, "Work"), this.#summary);
    summary.addEventListener("click", () => {
      this.#isToggledByHand = true;
    });
    this.#work = element(
      "details.work",
      {},
      summary,
      this.#timeline.element,
      this.#states,
      this.#cards,
      element("p.run-id", {}, `Run ${turn.record.runId}`),
    );
    this.#work.addEventListener("toggle", () => onChange(turn));
    this.element = element("section.turn", {}, messageOf(turn.record), this.#reply, this.#work);
  }

  update({ now, isLast }) {
    const turn = this.#turn;
    const { work, pending } = turn;
    const span = spanOf(work, turn.isActive ? Math.max(now, work.time) : work.time);
    this.#answer.update(turn);
    this.#updateNotices();
    setChildren(this.#questions, pending.map(this.#questionOf));
    words.showStatus(this.#status, turn.status);
    this.#reconnect.hidden = !turn.lostBecause;
    setText(this.#summary, summaryOf(work, span));

    if (!this.#isToggledByHand) this.#work.open = isLast && hasMoreThanItsAnswer(work);
    if (!this.#work.open) return;
    const waiting = new Set(pending.map((call) => call.id));
    const frame = { liveAnswer: work.liveAnswer, waiting, isLost: !turn.isActive };
    this.#timeline.update(work, span, frame);
    this.#updateStates(work.states);
    setChildren(this.#cards, [renderCards(work, frame)]);
  }

  /** The element whose end should be in view, or `null` if the turn's start is enough. */
  get focalPoint() {
    const { work, isActive } = this.#turn;
    if (!isActive) return this.#answer.wasLive ? this.#reply : null;
    if (this.#questions.firstChild) return this.#questions.firstChild;
    if (work.liveAnswer || !this.#work.open) return this.#reply;
    const cards = [...this.#cards.querySelectorAll(".agent")];
    const latest = cards.findLast((card) => card.dataset.status === "running") ?? cards.at(-1);
    const isCrowded = latest?.parentElement.childElementCount > MOST_WATCHED;
    return isCrowded ? this.#timeline.element : (latest ?? this.#work);
  }

  /** If this is in view, the reader has not lost their way. */
  get landmark() {
    return this.focalPoint ?? this.#reply;
  }

  #updateNotices() {
    const notices = noticesOf(this.#turn);
    if (JSON.stringify(notices) === this.#shownNotices) return;
    this.#shownNotices = JSON.stringify(notices);
    const elements = notices.map(([tone, text]) => {
      const notice = element("p.notice", {}, text);
      notice.dataset.tone = tone;
      return notice;
    });
    this.#notices.replaceChildren(...elements);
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

function messageOf({ task, inputs = {}, files }) {
  const { task: text = task, ...others } = inputs;
  const list = element("dl");
  for (const [name, value] of Object.entries(others)) {
    list.append(element("dt", {}, name), element("dd", { dir: "auto" }, value));
  }
  const isEmpty = !(text?.trim() || list.firstChild || files.length);
  return element(
    "div.message",
    {},
    element("h2.unseen", {}, "Your message"),
    list,
    element("p", { dir: "auto" }, isEmpty ? "Run" : (text?.trim() ?? "")),
    element("ul.files", {}, ...files.map((file) => fileChip(file))),
  );
}

function summaryOf({ agents, calls, done }, { start, end }) {
  const names = new Set([...agents.values()].map((agent) => agent.name));
  const usage = done?.metadata;
  return words.joined(
    names.size && words.count(names.size, "agent"),
    calls.size && words.count(calls.size, "tool call"),
    end > start && words.duration(end - start),
    usage && `${words.tokens(usage)} (${words.tokensInAndOut(usage)})`,
    usage && words.cost(usage.cost_usd),
  );
}

function hasMoreThanItsAnswer({ agents, calls, states, liveAnswer }) {
  if (agents.size > 1 || calls.size || states.size) return true;
  return [...agents.values()].some((agent) => agent.parts.some((part) => part !== liveAnswer));
}
