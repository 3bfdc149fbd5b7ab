// A turn that the page did not watch, from the `summary` that its thread has.

import { readEvents } from "./events.js";
import { Work } from "./work.js";

const LOAD_MS = 60_000;

export const hasEnded = ({ status }) => !["queued", "running", "paused"].includes(status);

export function recordOf({ run_id: runId, task, inputs, files, started }) {
  const message = inputs ? { inputs, files } : { task, files };
  const startedAt = started * 1000;
  return { ...message, runId, startedAt, isBackground: true, lastEventId: "", chunks: [] };
}

export function doneOf({ status, output, usage, messages, transcript, unread }) {
  const citations = output ? messages.at(-1)?.citations : [];
  const metadata = { ...usage, status, messages, transcript, unread, citations };
  return { kind: "done", content: output, metadata };
}

/** A thread outlives its runs, and then has only the work that its transcript tells of. */
export async function fetchWork(summary, { server, node }) {
  let work = new Work(node.kind);
  try {
    const signal = AbortSignal.timeout(LOAD_MS);
    for await (const events of readEvents(
      await server.events(summary.run_id, "", signal),
      signal,
    )) {
      for (const { chunk } of events) {
        if (chunk.kind === "restart") work = new Work(node.kind);
        else work.add(chunk);
      }
    }
  } catch (error) {
    if (error.status !== 404) throw error;
    for (const chunk of chunksOf(summary)) work.add(chunk);
    work.isFromTranscript = true;
  }
  if (!work.hasEnded) throw new Error("the response ended early");
  return work;
}

function* chunksOf(summary) {
  const speakers = [];
  const chunk = (kind, content, metadata = {}) => {
    return { kind, content, metadata, node_id: speakers.length, node_name: speakers.at(-1) };
  };
  for (const message of (summary.transcript ?? summary.messages).slice(1)) {
    const { role, content, sender, files, call_id: callId, failed } = message;
    if (callId) {
      yield chunk("tool_result", content, { call_id: callId, failed, cause: "error", files });
    } else if (role === "user") {
      yield chunk("message", content, { number: content, files });
    } else {
      if (sender !== speakers.at(-1)) {
        if (speakers.length) yield chunk("node_end", "");
        speakers.push(sender);
        yield chunk("node_start", "");
      }
      if (content) yield* [chunk("token", content), chunk("results_read", "")];
      for (const { id, name, arguments: json } of message.tool_calls) {
        yield chunk("tool_call", json, { call_id: id, tool: name });
      }
    }
  }
  if (speakers.length) yield chunk(summary.output ? "node_end" : "node_cancelled", "");
  yield doneOf(summary);
}
