// Drives the class behind `useChat`: `node vercel.mjs URL ai6`.

import assert from "node:assert/strict";
import { Chat } from "./chat.mjs";
import { approveAsManager, gate, turnsOf, until } from "./desk.mjs";

// A second turn, regenerate, and an edit.
let chat = new Chat("edits");
await chat.sendMessage({ text: "hello" });
await chat.sendMessage({ text: "ship 7" });
assert.equal(chat.texts.at(-1), "So: So: hello | ship 7");
await chat.regenerate();
assert.deepEqual(chat.texts, ["hello", "So: hello", "ship 7", "So: I have."]);
assert.deepEqual(await turnsOf("edits"), ["completed: hello", "completed: ship 7"]);
await chat.sendMessage({ text: "goodbye", messageId: chat.messages[0].id });
assert.deepEqual(chat.texts, ["goodbye", "So: goodbye"]);
assert.deepEqual(await turnsOf("edits"), ["completed: goodbye"]);

// Stop, and a new message at once.
await gate("close");
chat = new Chat("stops");
chat.sendMessage({ text: "hold" });
await until(() => chat.texts[1] === "So: ");
await chat.stop();
await chat.sendMessage({ text: "never mind" });
assert.equal(chat.texts.at(-1), "So: hold | never mind");
assert.deepEqual(await turnsOf("stops"), ["cancelled: hold", "completed: never mind"]);

// A reload in mid-answer, by a page that has kept the start of that answer and one that has not.
chat = new Chat("reloads", { body: { background: true } });
chat.sendMessage({ text: "hold" });
await until(() => chat.texts[1] === "So: ");
await chat.stop();
const pages = [2, 1].map((kept) => new Chat("reloads", { messages: chat.messages.slice(0, kept) }));
const resumes = pages.map((page) => page.resumeStream());
await until(() => pages.every((page) => page.status === "streaming"));
await gate("open");
await Promise.all(resumes);
await pages[0].resumeStream(); // nothing is open now
for (const page of pages) assert.deepEqual(page.texts, ["hold", "So: hold"]);

// A manager's verdict reaches the customer's chat.
chat = new Chat("manager");
await chat.sendMessage({ text: "refund 8" });
assert.equal(chat.calls[0].state, "approval-requested");
const waiting = chat.resumeStream();
await until(() => chat.status === "streaming" && chat.calls[0]?.state === "approval-requested");
await approveAsManager("manager");
await waiting;
assert.deepEqual(chat.texts, ["refund 8", "So: So: refund 8"]);
assert.deepEqual(
  chat.calls.map((call) => call.output),
  ["refunded 8"],
);

// The customer's own verdict, in an attached run and in a background one.
for (const [order, background] of [false, true].entries()) {
  chat = new Chat(`own ${order}`, { body: { background } });
  await chat.sendMessage({ text: `refund ${order}` });
  await chat.addToolApprovalResponse({ id: chat.calls[0].approval.id, approved: true });
  await until(() => chat.status === "ready" && chat.calls[0].state === "output-available");
  assert.deepEqual(chat.texts, [`refund ${order}`, `So: So: refund ${order}`]);
}
