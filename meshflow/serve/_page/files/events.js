// Reads a run's server-sent events.

import { exactNumbers } from "./words.js";

/** The page keeps a state and a typed value as JSON text, since JavaScript would round numbers. */
function parseChunk(json) {
  const chunk = JSON.parse(json);
  const exactly = (key) => {
    const marked = json.replace(/([{,]")(?=\d+":)/g, "$1\\u0000"); // or such keys would be sorted
    const text = JSON.stringify(JSON.parse(marked, exactNumbers).metadata[key], null, 2);
    return text.replace(/^( *")\\u0000(?=\d+":)/gm, "$1");
  };
  if (chunk.kind === "state") chunk.content = exactly("state");
  if (chunk.kind === "done" && "value" in chunk.metadata)
    chunk.metadata.value_json = exactly("value");
  return chunk;
}

/** Yields the `{ id, chunk }` events that came in each read. `signal` closes the connection. */
export async function* readEvents(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream(), { signal }).getReader();
  let rest = "";
  let id = null;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    const events = [];
    for (const line of lines) {
      if (line.startsWith("id:")) {
        id = line.slice(3).trim();
      } else if (line.startsWith("data:")) {
        events.push({ id, chunk: parseChunk(line.slice(5)) });
        id = null;
      }
    }
    if (events.length) yield events;
  }
}
