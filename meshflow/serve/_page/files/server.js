// Requests to the App. Every address is relative, so that the page works under a prefix.

import { tabStorage } from "./storage.js";
import { exactNumbers } from "./words.js";

/** How long a server may take to stop a run, before the page gives up waiting. */
export const STOP_MS = 5000;

/** The server has answered, and said no. */
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }

  /** Whether it is the App's own, and says no more than the form for the token does. */
  get isAboutToken() {
    return this.status === 401 && this.message.includes("bearer token");
  }
}

/** A failed request's cause, to follow a colon. */
export const causeOf = (error) =>
  error instanceof Refusal ? error.message : "the server cannot be reached";

export class Server {
  #token = tabStorage.get("token");
  #clockOffset = 0;
  #onUnauthorized;

  /** `onUnauthorized` is told of each 401, and whether that request had a token. */
  constructor(onUnauthorized) {
    this.#onUnauthorized = onUnauthorized;
  }

  useToken(token) {
    this.#token = token.trim();
    tabStorage.set("token", this.#token);
  }

  /** The server's time, in seconds, which is what chunks have. */
  get now() {
    return Date.now() / 1000 + this.#clockOffset;
  }

  async describeNode(signal) {
    const node = await (await this.#request("GET", "node", { signal })).json();
    this.#clockOffset = node.time - Date.now() / 1000;
    return node;
  }

  start(body, signal) {
    return this.#request("POST", "runs", { body, signal });
  }

  events(runId, lastEventId, signal) {
    const headers = { "Last-Event-ID": lastEventId };
    return this.#request("GET", `runs/${runId}/events`, { signal }, headers);
  }

  stop(runId) {
    const signal = AbortSignal.timeout(STOP_MS);
    return this.#request("DELETE", `runs/${runId}`, { keepalive: true, signal });
  }

  /** `json` is sent as it is, since parsing it would round its numbers. */
  answer(runId, callId, json, signal) {
    const body = `{"call_id": ${JSON.stringify(callId)}, "answer": ${json}}`;
    return this.#request("POST", `runs/${runId}/answers`, { body, signal });
  }

  async pending(runId) {
    return (await (await this.#request("GET", `runs/${runId}`)).json()).pending;
  }

  async markdown(runId) {
    return (await this.#request("GET", `_page/markdown/${runId}`)).json();
  }

  async #request(method, path, options = {}, moreHeaders = {}) {
    const token = this.#token;
    const headers = { "Content-Type": "application/json", ...moreHeaders };
    // A header holds bytes, and `fetch` throws on any character that is not one.
    if (token) headers.Authorization = `Bearer ${asBytes(token)}`;
    const response = await fetch(path, { method, headers, ...options });
    if (response.ok) return response;
    const refusal = new Refusal(response.status, await detailOf(response));
    if (refusal.status === 401 && token === this.#token) this.#onUnauthorized(Boolean(token));
    throw refusal;
  }
}

const asBytes = (text) =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

async function detailOf(response) {
  const detail = (await response.json().catch(() => null))?.detail;
  if (!detail) return `the server answered ${response.status}`;
  return typeof detail === "string" ? detail : JSON.stringify(detail);
}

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
