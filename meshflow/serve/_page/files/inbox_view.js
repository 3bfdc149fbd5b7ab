// The inbox, and the count on the link that leads to it.

import { linkTo, threadAddress } from "./address.js";
import { byId, element, holdsFocus, setChildren, setText } from "./dom.js";
import { keyOf } from "./inbox.js";
import { QuestionList } from "./question_list.js";
import { QuestionView } from "./question_view.js";
import { causeOf } from "./server.js";
import { ago, unmasked } from "./words.js";

const NO_OWNER =
  "This server cannot list the calls that wait, since its callers have no names. " +
  "Start it with --owner NAME, or have its App's prepare give each an owner.";

class ItemView {
  #age = element("time");
  #link = element("a", {}, "Open the conversation");
  #question;

  constructor(call, answer) {
    const owner = element("bdi", {}, unmasked(call.owner) || "An unnamed caller");
    this.#question = new QuestionView(call, { runId: call.run_id, takesAnswers: true, answer });
    this.element = element(
      "li",
      {},
      element("p.about", {}, element("b", {}, owner), this.#age, this.#link),
      element("p.task", { dir: "auto" }, unmasked(call.task)),
      ...(call.messages ?? []).map((text) =>
        element("p.task", {}, element("small", {}, "Then: "), element("bdi", {}, unmasked(text))),
      ),
      this.#question.element,
    );
  }

  update(call, { catalog, server }) {
    const address = threadAddress(call.thread);
    setText(this.#age, `asked ${ago(call.since, server.now)}`);
    this.#link.href = linkTo(address);
    this.#link.hidden = call.thread === null || catalog.get(address)?.owner !== call.owner;
    this.#question.update(call);
  }
}

export class InboxView {
  #inbox = null;
  #items;

  constructor() {
    byId("more-calls").addEventListener("click", () => this.#inbox.grow());
  }

  paint(workspace, isShown) {
    const { inbox, node } = workspace;
    if (inbox !== this.#inbox) {
      this.#inbox = inbox;
      this.#items = new QuestionList(
        keyOf,
        (call) => new ItemView(call, (fields) => this.#answer(call, fields)),
      );
    }
    const total = inbox.calls.length;
    byId("to-inbox").hidden = !node.takes_answers;
    byId("to-inbox").ariaCurrent = isShown ? "page" : null;
    setText(byId("count"), total ? `${total}${inbox.hasMore ? "+" : ""}` : "");
    const [panel, list] = [byId("inbox"), byId("calls")];
    const [wasShown, hadFocus] = [!panel.hidden, panel.contains(document.activeElement)];
    panel.hidden = !isShown;
    if (!isShown) {
      if (wasShown && (hadFocus || document.activeElement === document.body))
        byId("scroller").focus();
      this.#items.closeGaps();
      return setText(byId("inbox-news"), "");
    }
    setChildren(list, this.#items.update(inbox.calls, workspace));
    // Not on the next Approve, which a key that is still held down would press.
    if (!wasShown || (hadFocus && !holdsFocus(panel))) {
      byId("inbox-title").focus({ preventScroll: true });
    }
    byId("more-calls").hidden = !inbox.canGrow;
    setText(byId("inbox-state"), stateOf(workspace));
  }

  /** The call's form goes either way, so the outcome is told above the list. */
  async #answer(call, fields) {
    const what = `Your answer to ${call.tool}`;
    try {
      await this.#inbox.answer(call, fields);
      setText(byId("inbox-news"), `${what} was sent.`);
    } catch (error) {
      const isLate = [404, 409].includes(error.status);
      setText(
        byId("inbox-news"),
        isLate ? `${what} came too late, and had no effect: ${error.message}.` : "",
      );
      throw error;
    }
  }
}

function stateOf({ inbox, node }) {
  if (!node.takes_answers) return "This server takes no answers.";
  if (!node.can_list) return NO_OWNER;
  if (inbox.error) return `This list may be out of date: ${causeOf(inbox.error)}.`;
  return inbox.isLoaded && !inbox.calls.length ? "No call waits for you." : "";
}
