// One turn: the message, its answer, whatever waits for a person, and beneath those the work.

import { AnswerView } from "./answer_view.js";
import { element, holdsFocus, setChildren } from "./dom.js";
import { MessageView } from "./message_view.js";
import { noticesOf } from "./notices.js";
import { QuestionList } from "./question_list.js";
import { QuestionView } from "./question_view.js";
import { SourcesView } from "./sources_view.js";
import { button, notice, showStatus } from "./widgets.js";
import { WorkPanel } from "./work_panel.js";

export class TurnView {
  #turn;
  #conversation;
  #onIdle;
  #message;
  #answer;
  #sources = new SourcesView();
  #notices = element("div.notices", { ariaLive: "polite" });
  #shownNotices = "[]";
  #questions = element("div.questions", { ariaLive: "polite" });
  #questionViews;
  #status = element("span.status");
  #buttons;
  #work;

  /**
   * `actions` are those of `main.js`. Of `hooks`, `onChange` asks for an `update`, and `onHold` and
   * `onFollow` stop and start the scrolling that follows the run.
   */
  constructor(turn, conversation, actions, { onChange, onHold, onFollow }) {
    this.#turn = turn;
    this.#conversation = conversation;
    this.#onIdle = actions.focusBox;
    this.#message = new MessageView(turn, conversation, actions);
    this.#answer = new AnswerView(onHold);
    this.#work = new WorkPanel(turn, onChange);
    this.#questionViews = new QuestionList(
      (call) => call.call_id,
      (call) =>
        new QuestionView(call, {
          runId: turn.record.runId,
          takesAnswers: conversation.node.takes_answers,
          answer: async (fields) => {
            await turn.pendingCalls.answer(call, fields).finally(onChange);
            if (!turn.waiting.length) onFollow();
          },
        }),
    );
    const action = (label, act) => button("button.quiet", label, () => act(turn));
    this.#buttons = {
      reconnect: action("Reconnect", () => turn.reconnect()),
      cancel: action("Cancel", actions.cancel),
      retry: action("Try again", actions.tryAgain),
      regenerate: action("Regenerate", actions.regenerate),
      steps: action("Steps", actions.showSteps),
    };
    const buttons = [this.#answer.copyButton, ...Object.values(this.#buttons)];
    this.reply = element(
      "div.reply",
      { tabIndex: -1 },
      this.#answer.element,
      this.#answer.foldButton,
      this.#sources.element,
      this.#notices,
      this.#questions,
      element("div.reply-actions", {}, this.#status, ...buttons),
    );
    this.element = element(
      "section.turn",
      {},
      this.#message.element,
      this.reply,
      this.#work.element,
    );
  }

  /** `place` says whether it `isLive` and `isLast`, and whether the reader `mayReplace` it. */
  update(place, now) {
    const turn = this.#turn;
    const { task, inputs } = turn.record;
    const isKnown = this.#conversation.node.inputs ? Boolean(inputs) : typeof task === "string";
    const mayReplace = place.mayReplace && isKnown;
    this.element.classList.toggle("live", place.isLive || turn.isActive);
    this.#message.update({ mayReplace });
    this.#answer.update(turn);
    this.#sources.update(turn.work.citations);
    this.#updateNotices();
    this.#updateQuestions(turn.waiting);
    this.#updateButtons(place.isLive, place.isLast && mayReplace);
    showStatus(this.#status, turn.status);
    this.#work.update({ now, isLive: place.isLive });
  }

  /** The element whose end should be in view, or `null` if the turn's start is enough. */
  get focalPoint() {
    const { work, isActive } = this.#turn;
    if (!isActive) return this.#answer.wasLive ? this.reply : null;
    if (this.#firstQuestion) return this.#firstQuestion;
    const isAnswering = work.liveAnswer && !work.isDrafting;
    return (isAnswering ? null : this.#work.focalPoint) ?? this.reply;
  }

  /** Not on an Approve, which a key that is still held down would press. */
  focus() {
    (this.#firstQuestion ?? this.reply).focus({ preventScroll: true });
  }

  get #firstQuestion() {
    return this.#questions.querySelector(":scope > :not([inert])");
  }

  #updateButtons(isLive, mayRedo) {
    const [turn, conversation] = [this.#turn, this.#conversation];
    const { record, lostTo, needsAnotherTry } = turn;
    const isBeyondStop = turn.isActive ? !isLive : Boolean(lostTo && !record.runId);
    const shown = {
      reconnect: lostTo && !turn.isForgotten,
      cancel: isBeyondStop && !record.isStopAsked,
      retry: mayRedo && needsAnotherTry,
      regenerate:
        mayRedo && turn.work.hasEnded && (!needsAnotherTry || conversation.canResume(turn)),
      steps: conversation.node.debug && record.runId && record.isBackground && !turn.isHeld,
    };
    for (const [name, isShown] of Object.entries(shown)) this.#buttons[name].hidden = !isShown;
  }

  #updateQuestions(waiting) {
    // Not after a tap, or a phone would bring up its keyboard.
    const hadFocus = this.#questions.querySelector(":focus-visible") !== null;
    setChildren(this.#questions, this.#questionViews.update(waiting));
    if (!hadFocus || holdsFocus(this.#questions)) return;
    if (waiting.length) this.focus();
    else this.#onIdle();
  }

  #updateNotices() {
    const notices = noticesOf(this.#turn, this.#conversation);
    if (JSON.stringify(notices) === this.#shownNotices) return;
    this.#shownNotices = JSON.stringify(notices);
    this.#notices.replaceChildren(...notices.map(([tone, text]) => notice(tone, text)));
  }
}
