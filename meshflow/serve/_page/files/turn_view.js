// One turn: the message, its answer, whatever waits for a person, and beneath those the work.

import { AnswerView } from "./answer_view.js";
import { element, memoize, setChildren, setText } from "./dom.js";
import { noticesOf } from "./notices.js";
import { QuestionView } from "./question_view.js";
import { spanOf, TimelineView } from "./timeline_view.js";
import { button, fileChip, notice, showStatus } from "./widgets.js";
import * as words from "./words.js";
import { renderCards } from "./work_view.js";

/** With more agents than this side by side, the timeline is what stays in view. */
const MOST_WATCHED = 4;

const CROWDED_ROW = `.row:has(> :nth-child(${MOST_WATCHED + 1}))`;

export class TurnView {
  #turn;
  #node;
  #onIdle;
  #answer = new AnswerView();
  #notices = element("div.notices", { ariaLive: "polite" });
  #shownNotices = "";
  #questions = element("div.questions", { ariaLive: "polite" });
  #questionOf;
  #status = element("span.status");
  #reconnect;
  #retry;
  #summary = element("span.figures");
  #timeline = new TimelineView();
  #states = element("div.states");
  #cards = element("div.cards");
  #work;
  #isToggledByHand = false;

  /** `onChange` asks for an `update`. `onIdle` takes the focus once no call is left to answer. */
  constructor(turn, node, { onChange, onAnswered, onRetry, onIdle }) {
    this.#turn = turn;
    this.#node = node;
    this.#onIdle = onIdle;
    this.#questionOf = memoize((call) => {
      const answer = (json) => turn.pendingCalls.answer(call, json).then(onAnswered);
      return new QuestionView(call, node.takes_answers || call.isOnClient ? answer : null).element;
    });
    this.#reconnect = button("button.quiet", "Reconnect", () => turn.follow());
    this.#retry = button("button.quiet", "Try again", () => {
      onIdle();
      onRetry();
    });
    const actions = [this.#status, this.#answer.copyButton, this.#reconnect, this.#retry];
    this.reply = element(
      "div.reply",
      { tabIndex: -1 },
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
    this.#work.addEventListener("toggle", onChange);
    this.element = element("section.turn", {}, messageOf(turn.record), this.reply, this.#work);
  }

  update({ now, isLast }) {
    const turn = this.#turn;
    const { work, waiting, status, isActive } = turn;
    const span = spanOf(work, isActive ? Math.max(now, work.time) : work.time);
    this.#answer.update(turn);
    this.#updateNotices();
    this.#updateQuestions(waiting);
    showStatus(this.#status, status);
    this.#reconnect.hidden = !turn.lostTo || turn.isForgotten;
    this.#retry.hidden = !(isLast && turn.needsAnotherTry);
    setText(this.#summary, summaryOf(work, span));

    if (!this.#isToggledByHand) this.#work.open = isLast && hasMoreThanItsAnswer(work);
    if (!this.#work.open) return;
    const frame = {
      liveAnswer: work.liveAnswer,
      waiting: new Set(waiting.map((call) => call.id)),
      unfinished: isActive ? null : status,
    };
    this.#timeline.update(work, span, frame);
    this.#updateStates(work.states);
    setChildren(this.#cards, [renderCards(work, frame)]);
  }

  /** The element whose end should be in view, or `null` if the turn's start is enough. */
  get focalPoint() {
    const { work, isActive } = this.#turn;
    if (!isActive) return this.#answer.wasLive ? this.reply : null;
    if (this.#questions.firstChild) return this.#questions.firstChild;
    if (work.liveAnswer || !this.#work.open) return this.reply;
    const cards = [...this.#cards.querySelectorAll(".agent")];
    const latest = cards.findLast((card) => card.dataset.status === "running") ?? cards.at(-1);
    if (latest?.closest(CROWDED_ROW)) return this.#timeline.element;
    // The whole row, or the view would hop from one card to another as they end.
    return latest?.closest(".row:has(> :nth-child(2))") ?? latest ?? this.#work;
  }

  /** Not on an Approve, which a key that is still held down would press. */
  focus() {
    (this.#questions.firstChild ?? this.reply).focus({ preventScroll: true });
  }

  #updateQuestions(waiting) {
    // Not after a tap, or a phone would bring up its keyboard.
    const hadFocus = this.#questions.querySelector(":focus-visible") !== null;
    setChildren(this.#questions, waiting.map(this.#questionOf));
    if (!hadFocus || this.#questions.contains(document.activeElement)) return;
    if (waiting.length) this.focus();
    else this.#onIdle();
  }

  #updateNotices() {
    const notices = noticesOf(this.#turn, this.#node);
    if (JSON.stringify(notices) === this.#shownNotices) return;
    this.#shownNotices = JSON.stringify(notices);
    this.#notices.replaceChildren(...notices.map(([tone, text]) => notice(tone, text)));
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
