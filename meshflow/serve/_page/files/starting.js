// Gets a turn its run. The turn's key makes that safe to repeat, after a lost reply or a reload.

import { asJson, causeOf, wasRefused } from "./server.js";
import { sizes } from "./words.js";

/** After this long the server may have forgotten a key, and the reader the message. */
const REPEAT_MS = 600_000;

/** The message has started no run, and the error says why in a sentence. */
export class NotStarted extends Error {}

export const notStarted = (error) => new NotStarted(`The run was not started: ${causeOf(error)}.`);

/** Returns the run's id, and its events if it is attached to this request. */
export async function startRun(turn, { server, node, requestFor, save }, signal) {
  const { record } = turn;
  const isRepeat = record.sentAt !== undefined;
  // Once the page has given up on a message, the reader may have sent it again.
  const isOver = record.isStopAsked || record.isGivenUp || Date.now() - record.sentAt > REPEAT_MS;
  if (isRepeat && isOver) return { runId: await findRun(record, server) };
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

/** Earlier files go again while they fit, and `record` and the model are told of the others. */
export function bodyOf(request, record, limit) {
  let bytes = new Blob([asJson(request)]).size;
  record.filesLeftOut = [];
  for (const file of request.history?.flatMap((message) => message.files ?? []) ?? []) {
    if (bytes <= limit || file.data === undefined) continue;
    bytes -= file.data.length;
    file.data = undefined;
    record.filesLeftOut.push(file.name);
  }
  if (bytes > limit) {
    const advice = request.history?.length ? "Send less, or press New." : "Send less.";
    const [size, most] = sizes(bytes, limit);
    throw new NotStarted(`This comes to ${size}, and the server takes ${most}. ${advice}`);
  }
  return asJson(request);
}

/** Has the server go on from a run's last saved step. Returns `false` if it cannot. */
export async function retryRun(server, runId) {
  try {
    await server.retry(runId);
  } catch (error) {
    if (error.status === 404) return false;
    // Another tab, or a request whose reply was lost, may have retried it.
    const run = await server.run(runId).catch(() => null);
    if (run && !["failed", "cancelled"].includes(run.status)) return true;
    if (error.status === 409) return false;
    throw new Error(`The run was not retried: ${causeOf(error)}.`);
  }
  return true;
}
