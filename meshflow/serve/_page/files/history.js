// What the agents are told of earlier turns, where the browser keeps the conversation.

const NOTE_CHARACTERS = 400;
const OF_THIS_TURN = "[A note of a tool call]";
const OF_A_REPLACED_TURN =
  "[A note of a tool call that was made for a turn which the user has since replaced]";

/** A Crew without `{task}` takes no message, so each of its runs is a job of its own. */
export const converses = (node) => node.inputs?.includes("task") ?? true;

/** The calls of a turn that may have had an effect. */
export const callsOf = ({ work }) => [...work.calls.values()].filter((call) => call.mayHaveActed);

/** The history of the turn `record`, which comes after `turns`. */
export function historyOf(turns, record) {
  const history = [];
  const addNotes = ({ notes = [] }) => {
    // They are the last speaker's, so that a handoff goes on where it was.
    const sender = history.findLast((message) => message.role === "assistant")?.sender ?? "";
    for (const content of notes) history.push({ role: "assistant", content, sender });
  };
  for (const turn of turns) {
    addNotes(turn.record);
    for (const message of withFiles(messagesOf(turn), turn.record)) history.push(message);
  }
  addNotes(record);
  return history;
}

/** Only these stay of turns that are replaced, so that no call is made again unawares. */
export const notesOf = (turns) =>
  turns.flatMap((turn) => [
    ...(turn.record.notes ?? []),
    ...callsOf(turn).map((call) => noteOf(call, OF_A_REPLACED_TURN)),
  ]);

/**
 * What a turn adds to the history. A failed turn might fail every later one, so it adds only what
 * keeps its tool calls from being made again.
 */
export function messagesOf(turn) {
  const { work, record } = turn;
  const { status, messages, transcript = messages } = work.done?.metadata ?? {};
  const isBlocked = work.errors.some((error) => error.metadata.is_task);
  const hasReply = transcript?.some((message) => message.role === "assistant");
  if (hasReply && status !== "failed" && !isBlocked) return transcript;
  if (![...work.calls.values()].some((call) => !call.isSearch)) return [];
  if (hasReply)
    return transcript.filter((each) => !isBlocked || each.role !== "user").map(harmless);
  const task = isBlocked ? [] : [{ role: "user", content: record.task ?? "" }];
  const notes = callsOf(turn).map((call) => {
    return { role: "assistant", content: noteOf(call, OF_THIS_TURN), sender: call.caller };
  });
  return [...task, ...notes];
}

/** Files and long results are what a provider is likeliest to have refused. */
function harmless({ files, ...message }) {
  const content =
    message.role === "tool" ? message.content.slice(0, NOTE_CHARACTERS) : message.content;
  return { ...message, content };
}

function noteOf({ caller, name: tool, arguments: args, hasResult, result }, heading) {
  const outcome = hasResult
    ? `gave: ${JSON.stringify(result.slice(0, NOTE_CHARACTERS))}`
    : "has no known result; it may have had some effect";
  return `${heading}\n${caller} called ${tool} with ${args.replace(/\s*\n\s*/g, " ")}\n${tool} ${outcome}`;
}

/** The server sends only summaries of files. In the first message, ours follow its own. */
function withFiles(said, { files, sent = [] }) {
  const messages = structuredClone(said);
  const later = [...sent];
  const sentAs = ({ role, content }) => {
    const index = later.findIndex(({ text }) => role === "user" && text === content);
    return index < 0 ? [] : later.splice(index, 1)[0].files;
  };
  for (const [position, message] of messages.entries()) {
    const ours = position ? sentAs(message) : files;
    const summaries = ours.length ? (message.files?.slice(-ours.length) ?? []) : [];
    for (const [index, summary] of summaries.entries()) summary.data = ours[index].data;
  }
  return messages;
}
