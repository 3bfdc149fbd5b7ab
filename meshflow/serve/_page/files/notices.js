// What a turn has to say beside its answer, as pairs of a tone and a sentence.

import { converses, messagesOf } from "./history.js";
import { causeOf } from "./server.js";
import { count, shortfall } from "./words.js";

const MOST_LISTED = 3;
const CLIENT_LEFT = "cancelled: the client left";

export function noticesOf(turn, { node, sendsHistory }) {
  const sources = [ofFiles, ofAnswers, ofErrors, ofShortfalls, ofEnding];
  const isLeftOut = sendsHistory && converses(node) && !turn.isActive && !messagesOf(turn).length;
  const ofHistory = isLeftOut ? [["plain", "The agents will not remember this turn."]] : [];
  return [...sources.flatMap((source) => source(turn, node)), ...ofHistory];
}

function ofAnswers({ pendingCalls }) {
  return pendingCalls.tooLate.map(([name, reason]) => [
    "bad",
    `Your answer to ${name} came too late, and had no effect: ${reason}.`,
  ]);
}

function ofFiles({ record: { filesLeftOut = [] } }) {
  if (!filesLeftOut.length) return [];
  return [["warn", `There was no room to send these again: ${filesLeftOut.join(", ")}.`]];
}

function ofErrors({ work, record }, { debug }) {
  const notices = work.errors.flatMap(({ node_name: name, content, metadata }) => {
    const lacksType = debug && !metadata.blocked && !content.startsWith(metadata.type);
    const cause = lacksType ? `${metadata.type}: ${content}` : content;
    const named = metadata.type === "RunTimeout" ? content : `${name}: ${cause}`;
    if (metadata.type !== "Cancelled") return [["bad", named]];
    if (record.isStopAsked) return [];
    if (content !== CLIENT_LEFT) return [["plain", `The run was ${content}.`]];
    return [["plain", "The run stopped when the page was left, or lost its connection."]];
  });
  const lacksId =
    work.done?.metadata.status === "failed" && !String(notices).includes(record.runId);
  const ofId = lacksId ? [["plain", `The run's id is ${record.runId}.`]] : [];
  return [...shortened(notices, "error"), ...ofId];
}

function ofShortfalls({ work: { agents, done } }) {
  const notices = [...agents.values()]
    .filter((agent) => shortfall(agent.finishReason))
    .map((agent) => ["warn", `The reply of ${agent.name} ${shortfall(agent.finishReason)}.`]);
  // A quiet agent may have written the answer.
  const ofAnswer = shortfall(done?.metadata.finish_reason ?? "");
  if (ofAnswer && !notices.length) return [["warn", `The answer ${ofAnswer}.`]];
  return shortened(notices, "warning");
}

function ofEnding({ status, work, record, lostTo, isForgotten }) {
  if (isForgotten) {
    return [["warn", "The server no longer has this run, so this is only what the page had seen."]];
  }
  const cause = lostTo ? `: ${causeOf(lostTo)}` : "";
  if (!record.runId && ["unconfirmed", "lost"].includes(status)) {
    return [["bad", `The server has not said whether this message started a run${cause}.`]];
  }
  if (status === "unconfirmed") {
    return [["bad", `The server has not confirmed that the run ${record.runId} stopped${cause}.`]];
  }
  if (status === "lost") return [["bad", `This turn is incomplete${cause}.`]];
  const isEmpty = work.hasEnded && !work.done.content && !["cancelled", "failed"].includes(status);
  return isEmpty ? [["plain", "The answer is empty."]] : [];
}

function shortened(notices, noun) {
  const rest = notices.length - MOST_LISTED;
  if (rest <= 1) return notices;
  const [tone] = notices[0];
  return [...notices.slice(0, MOST_LISTED), [tone, `And ${count(rest, `more ${noun}`)}, below.`]];
}
