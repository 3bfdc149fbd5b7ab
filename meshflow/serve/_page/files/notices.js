// What a turn has to say beside its answer, as pairs of a tone and a sentence.

import { count, shortfall } from "./words.js";

const MOST_LISTED = 3;
const CLIENT_LEFT = "cancelled: the client left";

export function noticesOf(turn) {
  return [...ofFiles(turn), ...ofErrors(turn), ...ofShortfalls(turn.work), ...ofEnding(turn)];
}

function ofFiles({ record: { filesLeftOut } }) {
  if (!filesLeftOut.length) return [];
  return [["warn", `There was no room to send these again: ${filesLeftOut.join(", ")}.`]];
}

function ofErrors({ work, record }) {
  const notices = work.errors.flatMap(({ node_name: name, content, metadata }) => {
    if (metadata.type !== "Cancelled") return [["bad", `${name}: ${content}`]];
    if (record.isStopAsked) return [];
    if (content !== CLIENT_LEFT) return [["plain", `The run was ${content}.`]];
    return [["plain", "The run stopped when the page was left, or lost its connection."]];
  });
  return shortened(notices, "error");
}

function ofShortfalls({ agents, done }) {
  const notices = [...agents.values()]
    .filter((agent) => shortfall(agent.finishReason))
    .map((agent) => ["warn", `The reply of ${agent.name} ${shortfall(agent.finishReason)}.`]);
  // A quiet agent may have written the answer.
  const ofAnswer = shortfall(done?.metadata.finish_reason ?? "");
  if (ofAnswer && !notices.length) return [["warn", `The answer ${ofAnswer}.`]];
  return shortened(notices, "warning");
}

function ofEnding(turn) {
  const { status, work, record, lostBecause } = turn;
  const leftOut = "Later messages will not carry this turn.";
  if (status === "unconfirmed") {
    const cause = lostBecause ? `: ${lostBecause}` : "";
    return [["bad", `The server has not confirmed that the run ${record.runId} stopped${cause}.`]];
  }
  if (status === "lost") return [["bad", `This turn is incomplete: ${lostBecause}. ${leftOut}`]];
  if (!work.hasEnded) return [];
  if (!turn.messages.length) return [["plain", leftOut]];
  const isEmpty = status !== "cancelled" && !work.done.content;
  return isEmpty ? [["plain", "The answer is empty."]] : [];
}

function shortened(notices, noun) {
  const rest = notices.length - MOST_LISTED;
  if (rest <= 1) return notices;
  const [tone] = notices[0];
  return [...notices.slice(0, MOST_LISTED), [tone, `And ${count(rest, `more ${noun}`)}, below.`]];
}
