// What a run's tree is made of: groups, agents and tool calls.

const TOGETHER = ["parallel team", "race team"];
const AS_THEY_RAN = ["flow", "parallel crew", "helpers", ""];
const FINISHES = { stop: "completed", length: "length", content_filter: "filtered" };

const FAILURES = { denied: "denied", interrupted: "cancelled", withdrawn: "withdrawn" };

/** The failed results that the first release stored have no `cause`. */
function causeInFirstRelease(content, needsApproval) {
  if (needsApproval && content.startsWith("the call was denied")) return "denied";
  const interrupted = /^(cancelled before it|the run ended before this|the call was interrupted)/;
  return interrupted.test(content) ? "interrupted" : "error";
}

export function statusAfter(finishReason) {
  if (finishReason === "handoff") return "handoff";
  return FINISHES[finishReason || "stop"] ?? "early";
}

/** A team, crew, chat or flow, or an agent's helpers. The members of a row are side by side. */
export class Group {
  type = "group";
  rows = [];

  constructor({ kind, name = "", position = 0 }) {
    Object.assign(this, { kind, name, position });
  }

  /** When its last member ended, which is `Infinity` while one is at work. */
  get end() {
    return latestEnd(this.rows.at(-1) ?? []);
  }

  add(member, time) {
    const row = this.rows.at(-1);
    const overlaps = AS_THEY_RAN.includes(this.kind) && this.end > time;
    if (!(row && (overlaps || TOGETHER.includes(this.kind)))) {
      this.rows.push([member]);
    } else if (overlaps && this.kind !== "helpers" && row.some((each) => each.end <= time)) {
      columnIn(row, time).add(member, time);
    } else {
      // Members start in any order on trio.
      row.splice(row.findLastIndex((each) => each.position <= member.position) + 1, 0, member);
    }
    return member;
  }
}

/** Of the member that ended last before `time`, so that a chain beside a slow task is one column. */
function columnIn(row, time) {
  const end = latestEnd(row.filter((each) => each.end <= time));
  const index = row.findIndex((each) => each.end === end);
  if (row[index].kind !== "column") {
    const column = new Group({ kind: "column", position: row[index].position });
    column.add(row[index], time);
    row[index] = column;
  }
  return row[index];
}

const latestEnd = (members) =>
  members.reduce((latest, member) => Math.max(latest, member.end), Number.NEGATIVE_INFINITY);

/** One start of an agent, or of a Crew's task. */
export class Agent {
  type = "agent";
  status = "running";
  end = Number.POSITIVE_INFINITY;
  usage = null;
  finishReason = "";
  error = "";
  calls = [];
  citations = [];
  /** Its texts, reasoning, calls, notes and helpers, in order. */
  parts = [];

  constructor({ node_name: name, metadata }, start) {
    const { place, position = 0, description = "", answers = false } = metadata;
    Object.assign(this, { name, start, place, position, description, answers });
  }

  write(type, text) {
    const isWithin = (part) => type === "text" && (part.isSearch || part.type === "draft");
    const last = this.parts.findLast((part) => !isWithin(part));
    if (last?.type === type && !last.isWhole) last.text += text;
    else this.parts.push({ type, text, callsBefore: this.calls.length });
  }

  endReply() {
    const last = this.parts.findLast((part) => !part.isSearch);
    if (last?.type === "text") last.isWhole = true;
  }

  /** A `reset` keeps the first `length` characters, which are always whole replies. */
  takeBack(length, reason) {
    this.dropRetry();
    let offset = 0;
    for (const part of this.parts.filter((each) => each.type === "text")) {
      if (offset >= length) this.parts[this.parts.indexOf(part)] = { ...part, type: "withdrawn" };
      offset += part.text.length;
    }
    this.parts.push({ type: "reset", reason });
    this.citations = this.citations.filter((citation) => citation.offset < length);
  }

  /** A draft is a call that the model is still writing. */
  draft({ call_id: id, tool: name }, text) {
    const draft = this.parts.findLast((part) => part.type === "draft" && part.id === id);
    if (draft) draft.text += text;
    else if (text) this.parts.push({ type: "draft", id, name, text });
  }

  /** Without an `id`, this drops them all. */
  dropDrafts(id = null) {
    this.parts = this.parts.filter((part) => part.type !== "draft" || (id && part.id !== id));
  }

  /** A failed request is shown as a retry until it turns out to be the last. */
  dropRetry() {
    if (this.parts.at(-1)?.type === "retry") this.parts.pop();
  }

  helpers() {
    if (this.parts.at(-1)?.type !== "group") this.parts.push(new Group({ kind: "helpers" }));
    return this.parts.at(-1);
  }
}

export class Call {
  type = "call";
  status = "running";
  end = Number.POSITIVE_INFINITY;
  position = 0;
  hasResult = false;
  progress = "";
  result = "";
  files = [];

  constructor({ content, node_name: caller, node_id: nodeId, metadata }, start) {
    const { call_id: id, tool: name, needs_approval: needsApproval } = metadata;
    Object.assign(this, { id, name, caller, start, needsApproval, arguments: content });
    this.isOnClient = Boolean(metadata.on_client);
    this.isBackground = Boolean(metadata.background);
    // A provider's search lies within a reply, whose text goes on after it.
    this.isSearch = Boolean(metadata.by_provider);
    // Of the other calls that belong to no agent, only a Flow's question needs no approval.
    this.isQuestion = nodeId === 0 && !needsApproval && !this.isOnClient;
  }

  get mayWait() {
    return this.needsApproval || this.isQuestion || this.isOnClient;
  }

  get mayHaveActed() {
    return !(this.isSearch || this.isQuestion || ["denied", "withdrawn"].includes(this.status));
  }

  finish({ content, metadata }, end) {
    let status = this.needsApproval ? "approved" : "completed";
    if (metadata.failed) {
      const cause = metadata.cause ?? causeInFirstRelease(content, this.needsApproval);
      status = FAILURES[cause] ?? "failed";
    }
    Object.assign(this, {
      status,
      end,
      hasResult: true,
      arguments: metadata.arguments ?? this.arguments,
      result: content,
      files: metadata.files ?? [],
    });
  }
}
