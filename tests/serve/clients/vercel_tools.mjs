// Streamed arguments and tools on the client: `node vercel_tools.mjs URL ai6 [threads]`.

import assert from "node:assert/strict";
import { ai, Chat } from "./chat.mjs";
import { options, until } from "./desk.mjs";

const order = (name, input) => `${name} ${JSON.stringify(input)}`;
const locate = order("locate", { precise: true });
const isDone = (chat) => chat.status === "ready" && chat.texts.at(-1).startsWith("Got");
const states = (chat) => chat.calls.map((call) => `${call.type.slice(5)} ${call.state}`);

/** `result` is what the client's tool gives. `chat.ran` has the calls that it was handed. */
function open(id, result, { sends = true, body } = {}) {
  const chat = new Chat(id, {
    body,
    sendAutomaticallyWhen: (state) =>
      sends &&
      (ai.lastAssistantMessageIsCompleteWithToolCalls(state) ||
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(state)),
    onToolCall: ({ toolCall: { toolName: tool, toolCallId, input } }) => {
      chat.ran.push([tool, input]);
      chat.addToolOutput({ tool, toolCallId, ...result });
    },
  });
  chat.ran = [];
  return chat;
}

// The client sees the arguments grow.
let chat = open("pieces");
const seen = new Set();
const { replaceMessage } = chat.state;
chat.state.replaceMessage = (index, message) => {
  const call = message.parts.find(ai.isToolUIPart);
  if (call?.state === "input-streaming") seen.add(call.input?.text);
  replaceMessage(index, message);
};
await chat.sendMessage({ text: order("write", { text: "a long story" }) });
assert.ok(seen.has("a l") && seen.has("a long story"), [...seen].join());
assert.deepEqual([states(chat), chat.ran], [["write output-available"], []]);

// A request that broke amid the arguments leaves a part that the next turn does not count.
chat = open("broken");
await chat.sendMessage({ text: `breaking ${order("write", { text: "again" })}` });
assert.deepEqual(states(chat), ["write output-error", "write output-available"]);
await chat.sendMessage({ text: "so?" });
assert.equal(chat.texts.at(-1), "Got wrote again");

// A tool on the client: alone, beside one of the server's, beneath a node, and in a background run.
const oslo = { output: { city: "Oslo" } };
for (const [number, [text, result, answer, body]] of [
  [locate, oslo, 'Got {"city":"Oslo"}'],
  [locate, { state: "output-error", errorText: "no signal" }, "Got Error: no signal"],
  [`${locate} and ${order("write", { text: "x" })}`, oslo, 'Got {"city":"Oslo"} | wrote x'],
  [order("helper", { task: locate }), oslo, 'Got Got {"city":"Oslo"}'],
  [locate, oslo, 'Got {"city":"Oslo"}', { background: true }],
].entries()) {
  chat = open(`client ${number}`, result, { body });
  await chat.sendMessage({ text });
  await until(() => isDone(chat));
  assert.deepEqual([chat.texts.at(-1), chat.ran], [answer, [["locate", { precise: true }]]]);
  assert.deepEqual(chat.calls.find((call) => call.type === "tool-locate").output, result.output);
}

// The next turn knows of a result that came only with the user's next message.
chat = open("late", oslo, { sends: false });
await chat.sendMessage({ text: locate });
await until(() => chat.calls[0].state === "output-available");
await chat.sendMessage({ text: "so?" });
assert.equal(chat.texts.at(-1), 'Got {"city":"Oslo"}');

// The same for a result that came later still.
chat = open("later still", oslo, { sends: false });
chat.addToolOutput = () => {};
await chat.sendMessage({ text: locate });
await chat.sendMessage({ text: "hello" });
Object.assign(chat.messages[1].parts.find(ai.isToolUIPart), { state: "output-available", ...oslo });
await chat.sendMessage({ text: "so?" });
assert.equal(chat.texts.at(-1), 'Got {"city":"Oslo"}');

// A call beside a node that makes one too has one part that succeeds.
chat = open("beside", oslo);
await chat.sendMessage({ text: `${locate} and ${order("helper", { task: locate })}` });
await until(() => isDone(chat));
assert.equal(states(chat).filter((state) => state === "locate output-available").length, 2);

// An output that the SDK would refuse to be sent back.
chat = open("odd", { output: { constructor: { prototype: 1 } } });
await chat.sendMessage({ text: locate });
await until(() => isDone(chat));

// A page that is loaded while the call waits is handed it, and sends the result.
if (options[1] === "threads") {
  chat = open("reloaded", oslo, { sends: false });
  await chat.sendMessage({ text: locate });
  const page = open("reloaded", oslo);
  page.messages = chat.messages.slice(0, 1);
  await page.resumeStream();
  await until(() => isDone(page));
  assert.equal(page.texts.at(-1), 'Got {"city":"Oslo"}');
}

// A streamed call waits for approval: alone, beneath a node, and beside a node that waits too.
const refund = (cents) => order("refund", { cents });
for (const text of [
  refund(1),
  order("helper", { task: refund(2) }),
  `${refund(3)} and ${order("helper", { task: refund(4) })}`,
]) {
  chat = open(`approval ${text.length}`);
  await chat.sendMessage({ text });
  for (const { approval } of chat.calls.filter((call) => call.state === "approval-requested")) {
    await chat.addToolApprovalResponse({ id: approval.id, approved: true });
  }
  await until(() => isDone(chat));
  const refunds = chat.calls.filter((call) => call.output?.startsWith("refunded"));
  assert.equal(refunds.length, text.split("refund").length - 1, states(chat).join());
  assert.ok(chat.calls.every((call) => call.state.startsWith("output-")));
}

// A background call has one part, which gets its result.
chat = open("later");
await chat.sendMessage({ text: order("later", { text: "slowly" }) });
assert.deepEqual(
  chat.calls.map((call) => call.output),
  ["wrote slowly"],
);
