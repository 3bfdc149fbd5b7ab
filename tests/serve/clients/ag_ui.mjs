// Drives AG-UI's own client: `node ag_ui.mjs URL`.

import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { approveAsManager, gate, getJson, turnsOf, until, url } from "./desk.mjs";

const open = (threadId) => new HttpAgent({ url: `${url}/ag-ui`, threadId });
const lastText = (agent) => agent.messages.at(-1).content;

function say(agent, content, parameters) {
  agent.addMessage({ id: `${agent.messages.length} ${content}`, role: "user", content });
  return agent.runAgent(parameters);
}

// A second turn, regenerate, and an edit.
let agent = open("edits");
await say(agent, "hello");
await say(agent, "ship 7");
assert.equal(lastText(agent), "So: hello | ship 7");
agent.setMessages(agent.messages.slice(0, 3));
await agent.runAgent();
assert.equal(lastText(agent), "So: I have.");
assert.deepEqual(await turnsOf("edits"), ["completed: hello", "completed: ship 7"]);
agent.setMessages([{ ...agent.messages[0], content: "goodbye" }]);
await agent.runAgent();
assert.equal(lastText(agent), "So: goodbye");
assert.deepEqual(await turnsOf("edits"), ["completed: goodbye"]);

// Stop, and a new message at once.
await gate("close");
agent = open("stops");
const stopped = say(agent, "hold").catch(() => {});
await until(() => lastText(agent) === "So: ");
agent.abortRun();
await stopped;
await say(agent, "never mind");
assert.equal(lastText(agent), "So: hold | never mind");
assert.deepEqual(await turnsOf("stops"), ["cancelled: hold", "completed: never mind"]);

// A reload in mid-answer. The protocol has no resume of a stream, so the page reads the thread.
agent = open("reloads");
const left = say(agent, "hold", { forwardedProps: { background: true } }).catch(() => {});
await until(() => lastText(agent) === "So: ");
agent.abortRun();
await left;
await gate("open");
await until(async () => (await getJson("/threads/reloads")).turns[0].output === "So: hold");
agent = open("reloads");
await say(agent, "and?");
assert.equal(lastText(agent), "So: hold | and?");

// A verdict reaches the customer's chat: the manager's, and then their own in each kind of run.
for (const [order, background] of [
  [8, false],
  [0, false],
  [1, true],
]) {
  const forwardedProps = { background };
  agent = open(`verdict ${order}`);
  await say(agent, `refund ${order}`, { forwardedProps });
  if (order === 8) await approveAsManager(agent.threadId);
  const [{ id }] = agent.pendingInterrupts;
  const resume = [{ interruptId: id, status: "resolved", payload: { approved: order !== 8 } }];
  await agent.runAgent({ resume, forwardedProps });
  const texts = agent.messages.map((message) => message.content);
  assert.deepEqual(texts, [`refund ${order}`, "So: ", `refunded ${order}`, `So: refund ${order}`]);
}
