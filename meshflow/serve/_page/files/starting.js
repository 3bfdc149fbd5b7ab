// Gets a turn its run. The turn's key makes that safe to repeat, after a lost reply or a reload.

import { causeOf, wasRefused } from "./server.js";

/** After this long the server may have forgotten a key, and the reader the message. */
const REPEAT_MS = 600_000;

/** The message has started no run, and the error says why in a sentence. */
export class NotStarted extends Error {}

export const notStarted = (error) => new NotStarted(`The run was not started: ${causeOf(error)}.`);

/** Returns the run's id, and its events if it is attached to this request. */
export async function startRun(turn, { server, node, requestFor, save }, signal) {
  const { record } = turn;
  const isRepeat = record.sentAt !== undefined;
  if (isRepeat && (record.isStopAsked || Date.now() - record.sentAt > REPEAT_MS)) {
    return { runId: await findRun(record, server) };
  }
  const body = await requestFor(turn, signal);
  signal.throwIfAborted();
  Object.assign(record, { sentAt: record.sentAt ?? Date.now(), isBackground: node.can_pause });
  await save(record);
  try {
    const response = await server.start(body, signal);
    return { runId: response.headers.get("X-Run-Id"), response: node.can_pause ? null : response };
  } catch (error) {
    if (!wasRefused(error)) throw error;
    // That this request was refused says nothing of the one before.
    if (isRepeat) return { runId: await findRun(record, server, notStarted(error)) };
    throw notStarted(error);
  }
}

async function findRun({ key, isStopAsked }, server, refusal = null) {
  try {
    return (await server.runByKey(key)).id;
  } catch (error) {
    if (error.status !== 404) throw error;
    const why = isStopAsked ? "it was stopped first" : "the server knows of none for this message";
    throw refusal ?? new NotStarted(`The run was not started: ${why}.`);
  }
}
