// The chunks of one attempt, kept short enough to store, and what a later attempt inherits.

export class ChunkLog {
  chunks = [];
  #writing = new Map();
  #latest = new Map();
  #drafts = new Map();

  /** Tokens in a row become one chunk, and only the latest progress and state are kept. */
  add(chunk) {
    const { kind, node_id: nodeId } = chunk;
    const draft = this.#drafts.get(chunk.metadata.call_id);
    if (kind === "tool_call_delta") return this.#addPiece(draft, chunk);
    if (kind === "tool_call" && draft) draft.content = "";
    const writing = this.#writing.get(nodeId);
    const slot = slotOf(chunk);
    if (writing?.kind === kind) {
      writing.content += chunk.content;
    } else if (this.#latest.has(slot)) {
      this.chunks[this.#latest.get(slot)] = chunk;
    } else {
      const copy = { ...chunk };
      if (slot) this.#latest.set(slot, this.chunks.length);
      this.#writing.set(nodeId, kind === "token" || kind === "reasoning" ? copy : null);
      this.chunks.push(copy);
    }
  }

  /** The pieces of a call's arguments are one chunk, which is emptied once the call is whole. */
  #addPiece(draft, chunk) {
    if (draft) {
      draft.content += chunk.content;
    } else {
      this.chunks.push({ ...chunk });
      this.#drafts.set(chunk.metadata.call_id, this.chunks.at(-1));
    }
  }
}

function slotOf({ kind, node_name: name, metadata }) {
  if (kind === "progress") return `progress ${metadata.call_id}`;
  return kind === "state" ? `state ${name}` : null;
}

/**
 * A resume replays saved steps in no time and without their reasoning. This puts both back from
 * the `Work` of the attempt before, moved later so that the wait between the two takes no room.
 */
export class Inheritance {
  #earlier;
  #byPlace;
  #byNodeId = new Map();
  #shift = null;

  constructor(earlier) {
    this.#earlier = earlier;
    this.#byPlace = new Map([...earlier.agents.values()].map((agent) => [agent.place, agent]));
  }

  /** Returns the chunks to add to `work` in place of `chunk`. */
  restore(chunk, work) {
    const { kind, node_id: nodeId, metadata } = chunk;
    if (kind === "node_start" || kind === "task_start") {
      const agent = this.#byPlace.get(metadata.place);
      const thoughts = agent?.parts.filter((part) => part.type === "reasoning") ?? [];
      this.#byNodeId.set(nodeId, { agent, thoughts });
    }
    const restored = [];
    if (metadata.replayed && (kind === "token" || kind === "tool_call")) {
      const thoughts = this.#byNodeId.get(nodeId)?.thoughts ?? [];
      while (thoughts.length && thoughts[0].callsBefore <= work.agents.get(nodeId).calls.length) {
        restored.push({
          ...chunk,
          kind: "reasoning",
          content: thoughts.shift().text,
          metadata: {},
        });
      }
    }
    return [...restored, this.#retimed(this.#withUsage(chunk))];
  }

  /** A run that is stopped while it is paused closes its nodes without knowing what they used. */
  #withUsage(chunk) {
    const usage = this.#byNodeId.get(chunk.node_id)?.agent?.usage;
    const isUnknown = chunk.kind === "node_cancelled" && chunk.metadata.time === undefined;
    return isUnknown && usage ? { ...chunk, metadata: { ...usage, time: undefined } } : chunk;
  }

  #retimed(chunk) {
    if (chunk.metadata.time === undefined) return chunk;
    this.#shift ??= Math.max(chunk.metadata.time - this.#earlier.time, 0);
    const time = this.#earlierTime(chunk);
    if (!Number.isFinite(time)) return chunk;
    return { ...chunk, metadata: { ...chunk.metadata, time: time + this.#shift } };
  }

  #earlierTime({ kind, node_id: nodeId, metadata }) {
    const agent = this.#byNodeId.get(nodeId)?.agent;
    const call = this.#earlier.calls.get(metadata.call_id);
    if (kind === "node_start" || kind === "task_start") return agent?.start;
    if (kind === "tool_call") return call?.start;
    if (!metadata.replayed) return null;
    if (kind === "tool_result") return call?.end;
    return ["node_end", "task_end", "node_cancelled", "error"].includes(kind) ? agent?.end : null;
  }
}
