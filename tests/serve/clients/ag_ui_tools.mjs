// Streamed arguments, tools on the client and an edit: `node ag_ui_tools.mjs URL`.

import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { url } from "./desk.mjs";

const order = (name, input) => `${name} ${JSON.stringify(input)}`;
const tools = [{ name: "paint", description: "Paints.", parameters: { type: "object" } }];
const open = (threadId) => new HttpAgent({ url: `${url}/ag-ui`, threadId });
const lastText = (agent) => agent.messages.at(-1).content;
const calls = (agent) => agent.messages.flatMap((message) => message.toolCalls ?? []);
const results = (agent) => agent.messages.filter((message) => message.role === "tool");

function add(agent, message) {
  agent.addMessage({ id: `own ${agent.messages.length}`, ...message });
}

/** Returns the run's outcome. */
async function run(agent, content, parameters, subscriber) {
  let outcome;
  if (content) add(agent, { role: "user", content });
  const onRunFinishedEvent = ({ event }) => {
    outcome = event.outcome;
  };
  await agent.runAgent({ tools, ...parameters }, { onRunFinishedEvent, ...subscriber });
  return outcome;
}

// The client sees the arguments grow.
let agent = open("pieces");
const pieces = [];
const onToolCallArgsEvent = ({ event }) => {
  pieces.push(event.delta);
};
await run(agent, order("write", { text: "a long story" }), {}, { onToolCallArgsEvent });
assert.equal(pieces.length, 6);
assert.equal(calls(agent)[0].function.arguments, '{"text":"a long story"}');

// A request that broke amid the arguments leaves no call behind.
agent = open("broken");
await run(agent, `breaking ${order("write", { text: "again" })}`);
assert.deepEqual(
  calls(agent).map((call) => call.function.arguments),
  ['{"text":"again"}'],
);

// A tool that the client has declared, one that the server has, and one beneath a node.
const paint = order("paint", { colour: "red" });
for (const [number, [text, result, answer, forwardedProps]] of [
  [paint, { content: "painted" }, "Got painted"],
  [paint, { content: "", error: "no brush" }, "Got Error: no brush"],
  [
    `${paint} and ${order("write", { text: "x" })}`,
    { content: "painted" },
    "Got painted | wrote x",
  ],
  [order("helper", { task: order("locate", {}) }), { content: "Oslo" }, "Got Got Oslo"],
  [paint, { content: "painted" }, "Got painted", { background: true }],
].entries()) {
  agent = open(`client ${number}`);
  const outcome = await run(agent, text, { forwardedProps });
  assert.deepEqual([outcome.type, agent.pendingInterrupts], ["success", []]);
  const [toolCallId] = outcome.pendingToolCallIds;
  assert.ok(calls(agent).some((call) => call.id === toolCallId));
  add(agent, { role: "tool", toolCallId, ...result });
  await run(agent, "", { forwardedProps });
  assert.equal(lastText(agent), answer);
  assert.equal(results(agent).length, calls(agent).length);
  await run(agent, "so?");
  assert.match(lastText(agent), new RegExp(result.content || result.error));
}

// The next turn knows of a result that came only with the user's next message.
agent = open("late");
const [toolCallId] = (await run(agent, paint)).pendingToolCallIds;
add(agent, { role: "tool", toolCallId, content: "painted" });
await run(agent, "so?");
assert.equal(lastText(agent), "Got painted");

// A result that comes after another turn reaches its own, and that other is not run again.
agent = open("later still");
const [lateId] = (await run(agent, paint)).pendingToolCallIds;
await run(agent, order("write", { text: "meanwhile" }));
add(agent, { role: "tool", toolCallId: lateId, content: "painted" });
await run(agent);
assert.equal(lastText(agent), "Got painted");

// An edit of a turn that used the client's tool is a new turn, though the old reply is kept.
agent = open("rewritten");
const [usedId] = (await run(agent, paint)).pendingToolCallIds;
add(agent, { role: "tool", toolCallId: usedId, content: "painted" });
await run(agent);
const [task, ...rest] = agent.messages;
agent.setMessages([{ ...task, content: order("write", { text: "instead" }) }, ...rest]);
await run(agent);
assert.equal(lastText(agent), "Got wrote instead");

// An approver edits a call, beside one that the client runs.
agent = open("edit");
await run(agent, `${order("refund", { cents: 9000 })} and ${paint}`);
const [{ id: interruptId, responseSchema }] = agent.pendingInterrupts;
assert.ok(responseSchema.properties.editedArgs);
const payload = { approved: true, editedArgs: { cents: 50 } };
const outcome = await run(agent, "", { resume: [{ interruptId, status: "resolved", payload }] });
assert.deepEqual(JSON.parse(calls(agent)[0].function.arguments), { cents: 50 });
add(agent, { role: "tool", toolCallId: outcome.pendingToolCallIds[0], content: "painted" });
await run(agent);
assert.match(lastText(agent), /refunded 50 \| painted$/);

// A background call has one result.
agent = open("later");
await run(agent, order("later", { text: "slowly" }));
assert.deepEqual(
  results(agent).map((message) => message.content),
  ["wrote slowly"],
);
