// What the reader can do to a turn or a conversation, and what the page asks before it does so.

import { threadIn } from "./address.js";
import { ask } from "./dialogs.js";
import { callsOf } from "./history.js";
import { titleOf } from "./list_view.js";
import { causeOf } from "./server.js";
import { count, listed } from "./words.js";
import { StillRunning } from "./workspace.js";

/** Goes on from the run's saved steps if the server can, and so repeats none of them. */
export async function tryAgain(conversation, turn) {
  if (conversation.canResume(turn) && (await conversation.resume(turn))) return true;
  return replace(conversation, turn, conversation.messageOf(turn), "Try again");
}

export const regenerate = (conversation, turn) =>
  replace(conversation, turn, conversation.messageOf(turn), "Regenerate");

export function edit(conversation, turn, message) {
  const { task, inputs, files } = message;
  const isBlank = inputs ? Object.values(inputs).includes("") : !(task.trim() || files.length);
  if (isBlank) throw new Error("The edit must not be blank.");
  return replace(conversation, turn, message, "Send the edit");
}

/** Returns whether the reader went through with it. */
async function replace(conversation, turn, message, verb) {
  await turn.loadDetails();
  const [texts, last] = [warningsFor(conversation, turn), conversation.turns.at(-1)];
  if (texts.length && !(await ask({ title: "Start this turn again?", texts, verb }))) return false;
  await conversation.replace(turn, message, last);
  return true;
}

function warningsFor({ turns, node }, turn) {
  const replaced = turns.slice(turns.indexOf(turn));
  const tools = replaced.flatMap(callsOf).map((call) => call.name);
  const isUnsure = replaced.some((each) => each.isSummary || !each.work.hasEnded);
  const told = "The agents are told of the calls, but may make them again.";
  return [
    replaced.length > 1 &&
      `The ${count(replaced.length - 1, "later turn")} will leave the conversation too.`,
    tools.length &&
      `The agents have called ${listed(tools)}. Whatever that did is not undone. ${told}`,
    !tools.length && isUnsure && `Whatever its tools have done is not undone. ${told}`,
    node.has_flow && "A Flow's own steps, and the calls of its quiet agents, may be made again.",
  ].filter(Boolean);
}

export function rename(workspace, entry) {
  const act = async (typed) => {
    const title = typed.trim().replace(/\s+/g, " ");
    if (!title) throw new Error("Type a title first.");
    await workspace.rename(entry.address, title).catch((error) => {
      throw new Error(`It was not renamed: ${causeOf(error)}.`);
    });
  };
  return ask({
    title: "Rename the conversation",
    verb: "Rename",
    label: "Title",
    value: entry.title,
    act,
  });
}

/** Returns whether it was deleted. */
export function remove(workspace, entry) {
  const place = threadIn(entry.address) ? "the server" : "this browser";
  let insists = false;
  const act = () =>
    workspace.delete(entry.address, { insists }).catch((error) => {
      if (!(error instanceof StillRunning))
        throw new Error(`It was not deleted: ${causeOf(error)}.`);
      insists = true;
      throw new Error(`${error.message} Press Delete again to leave it behind.`);
    });
  const texts = [titleOf(entry), `This stops its runs, and deletes it from ${place} for good.`];
  return ask({ title: "Delete this conversation?", texts, verb: "Delete", isDrastic: true, act });
}
