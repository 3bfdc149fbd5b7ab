// Reads a reply that has a search and two citations with both clients: `node sources.mjs URL ai7`.

import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "./chat.mjs";
import { url } from "./desk.mjs";

const text = "🧱 Well. 长城很长。 And it is old 👴.";
const passages = ["长城很长。", "it is old 👴."];
const pages = [
  { url: "https://wall.test/a?b=c", title: "长城 <b>" },
  { url: "https://age.test/", title: "Ages" },
];

const chat = new Chat("sources");
await chat.sendMessage({ text: "Go" });
const parts = (type) => chat.messages[1].parts.filter((part) => part.type === type);
assert.deepEqual(chat.texts, ["Go", text]);
assert.deepEqual(
  parts("source-url").map(({ url, title }) => ({ url, title })),
  pages,
);
const [search] = parts("tool-web_search");
assert.deepEqual([search.input, search.output], [{ queries: ["长城 length"] }, pages]);
if (process.argv[3] === "ai7") {
  const cited = parts("text")[0].citations.map((each) =>
    text.slice(each.startIndex, each.endIndex),
  );
  assert.deepEqual(cited, passages);
}
await chat.sendMessage({ text: "More" });

const agent = new HttpAgent({ url: `${url}/ag-ui`, threadId: "sources" });
agent.addMessage({ id: "1", role: "user", content: "Go" });
await agent.runAgent();
const { citations } = agent.messages.find((each) => each.content === text).metadata;
assert.deepEqual(
  citations.map(({ start, end }) => [...text].slice(start, end).join("")),
  passages,
);
const calls = agent.messages.flatMap((each) => each.toolCalls ?? []);
assert.deepEqual(
  calls.map((call) => [call.function.name, call.metadata]),
  [["web_search", { by_provider: true }]],
);
agent.addMessage({ id: "2", role: "user", content: "More" });
await agent.runAgent();
