// Folds a run's chunks into a tree of groups, agents and tool calls. It does no I/O.

import { shortfall } from "./words.js";
import { Agent, Call, Group, statusAfter } from "./work_parts.js";

export class Work {
  agents = new Map();
  calls = new Map();
  /** What each Flow last published. */
  states = new Map();
  /** The messages to the run that an agent has read, by number. */
  messages = new Map();
  errors = [];
  done = null;
  /** That of the latest chunk. */
  time = 0;
  /** The run has expired, so this has no times or usage of its agents. */
  isFromTranscript = false;
  #groups = new Map();
  #answerer = null;
  #justCancelled = [];

  /** `kind` is the served node's. */
  constructor(kind) {
    this.root = new Group({ kind });
  }

  get hasEnded() {
    return this.done !== null && !this.isPaused;
  }

  get isPaused() {
    return this.done?.metadata.status === "paused";
  }

  get finalStatus() {
    const { status, finish_reason: finishReason } = this.done.metadata;
    if (status !== "completed") return status;
    const isCut = [...this.agents.values()].some((agent) => shortfall(agent.finishReason));
    const ofAnswer = statusAfter(finishReason);
    return ofAnswer === "completed" && isCut ? "warnings" : ofAnswer;
  }

  /** Those of the answer come first, once that is known. */
  get citations() {
    return this.done?.metadata.citations ?? [...this.agents.values()].flatMap((a) => a.citations);
  }

  /** The text that is being written as the answer, or that was. */
  get liveAnswer() {
    const last = this.#answerer?.parts.findLast(
      (part) => !(["reasoning", "draft"].includes(part.type) || part.isSearch),
    );
    return last?.type === "text" ? last : null;
  }

  /** Whether the agent that answers is writing a call. */
  get isDrafting() {
    return this.#answerer?.parts.at(-1)?.type === "draft";
  }

  add(chunk) {
    const { kind, content, metadata } = chunk;
    const agent = this.agents.get(chunk.node_id);
    const call = this.calls.get(metadata.call_id);
    this.time = metadata.time ?? this.time;
    switch (kind) {
      case "token":
        agent?.write("text", content);
        break;
      case "reasoning":
        agent?.write("reasoning", content);
        break;
      case "results_read":
        agent?.endReply();
        break;
      case "tool_call_delta":
        agent?.draft(metadata, content);
        break;
      case "citation":
        agent?.citations.push(metadata);
        break;
      case "message":
        this.#read(agent, chunk);
        break;
      case "reset":
        agent?.dropDrafts();
        if (!metadata.keeps_text) agent?.takeBack(content.length, metadata.reason);
        break;
      case "request_failed":
        agent?.parts.push({ type: "retry", reason: content });
        break;
      case "node_start":
      case "task_start":
        this.#start(chunk);
        break;
      case "node_end":
      case "task_end":
        this.#close(agent, chunk, statusAfter(metadata.finish_reason));
        break;
      case "node_cancelled":
        this.#close(agent, chunk, "cancelled");
        this.#justCancelled.push(agent);
        return;
      case "error":
        this.errors.push(chunk);
        this.#close(agent, chunk, "failed");
        break;
      case "tool_call":
        this.#call(agent, new Call(chunk, this.time));
        break;
      case "progress":
        if (call) call.progress = content;
        break;
      case "tool_result":
        call?.finish(chunk, this.time);
        break;
      case "state":
        this.states.set(chunk.node_name, content);
        break;
      case "done":
        this.done = chunk;
        if (this.isPaused) this.#pause();
        break;
    }
    this.#justCancelled.length = 0;
  }

  #start(chunk) {
    const agent = new Agent(chunk, this.time);
    const { parent_id: parentId, groups = [] } = chunk.metadata;
    const parent = this.agents.get(parentId);
    const isInRoot = !parent && groups[0]?.kind === this.root.kind;
    let group = parent?.helpers() ?? this.root;
    for (const each of groups.slice(isInRoot ? 1 : 0)) {
      if (!this.#groups.has(each.place)) {
        this.#groups.set(each.place, group.add(new Group(each), this.time));
      }
      group = this.#groups.get(each.place);
    }
    this.agents.set(chunk.node_id, group.add(agent, this.time));
    if (agent.answers) this.#answerer = agent;
  }

  #close(agent, { content, metadata }, status) {
    if (!agent) return;
    agent.dropDrafts();
    const finishReason = metadata.finish_reason ?? "";
    Object.assign(agent, { status, finishReason, end: this.time, usage: metadata });
    if (status === "failed") {
      agent.dropRetry();
      agent.error = content;
    }
  }

  #call(agent, call) {
    this.calls.set(call.id, call);
    if (agent) {
      agent.dropDrafts(call.id);
      agent.calls.push(call);
      agent.parts.push(call);
    } else {
      this.root.add(call, this.time);
    }
  }

  #read(agent, { content: text, node_name: name, metadata: { number, files = [] } }) {
    if (!this.messages.has(number)) this.messages.set(number, { text, files, readers: new Set() });
    this.messages.get(number).readers.add(name);
    agent?.parts.push({ type: "message", text });
  }

  /** A pause closes nodes as a stop does, and only its `done` tells the two apart. */
  #pause() {
    const waiting = [...this.calls.values()].filter((call) => call.status === "running");
    for (const item of [...this.#justCancelled, ...waiting]) {
      if (item) Object.assign(item, { status: "paused", end: this.time });
    }
  }
}
