// Requests to the App. Every address is relative, so that the page works under a prefix.

import { tabStorage } from "./storage.js";

/** How long a server may take to stop a run, before the page gives up waiting. */
export const STOP_MS = 5000;
const PATIENCE_MS = 15_000;
const DELETE_MS = 45_000; // the server first waits for the thread's runs to stop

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

/** Whether the request is known to have done nothing. */
export const wasRefused = (error) => error instanceof Refusal && error.status < 500;

/** For `catch`, where it is no failure that the server has no such thing. */
export function unlessGone(error) {
  if (error.status !== 404) throw error;
  return {};
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The server refuses half a surrogate pair, which a model may have written. */
export const asJson = (data) =>
  JSON.stringify(data, (_key, value) => (typeof value === "string" ? value.toWellFormed() : value));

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
    const node = await this.#json("GET", "node", { signal });
    this.#clockOffset = node.time - Date.now() / 1000;
    return node;
  }

  markdown(text) {
    return this.#json("POST", "_page/markdown", { body: asJson({ text }) });
  }

  // Runs

  start(body, signal) {
    return this.#request("POST", "runs", { body, signal });
  }

  run(runId) {
    return this.#json("GET", runPath(runId));
  }

  runByKey(key) {
    return this.#json("GET", `runs?${query({ key })}`);
  }

  events(runId, lastEventId, signal) {
    const headers = { "Last-Event-ID": lastEventId };
    return this.#request("GET", `${runPath(runId)}/events`, { signal }, headers);
  }

  stop(runId) {
    const signal = AbortSignal.timeout(STOP_MS);
    return this.#request("DELETE", runPath(runId), { keepalive: true, signal });
  }

  retry(runId) {
    return this.#json("POST", `${runPath(runId)}/retry`);
  }

  tell(runId, message) {
    return this.#json("POST", `${runPath(runId)}/messages`, { body: asJson(message) });
  }

  /** Each of `fields` is JSON, which is sent as it is, since parsing it would round its numbers. */
  answer(runId, callId, fields) {
    const body = jsonObject(Object.entries({ call_id: JSON.stringify(callId), ...fields }));
    return this.#json("POST", `${runPath(runId)}/answers`, { body });
  }

  approvals(limit) {
    return this.#json("GET", `approvals?${query({ limit })}`);
  }

  steps(runId) {
    return this.#json("GET", `${runPath(runId)}/steps`);
  }

  async recording(runId) {
    return (await this.#request("GET", `${runPath(runId)}/recording`)).blob();
  }

  // Threads

  threads(limit, before) {
    return this.#json("GET", `threads?${query({ limit, before })}`);
  }

  thread(id, limit, before) {
    return this.#json("GET", `${threadPath(id)}?${query({ limit, before })}`);
  }

  renameThread(id, title) {
    return this.#json("PATCH", threadPath(id), { body: asJson({ title }) });
  }

  deleteThread(id) {
    return this.#request("DELETE", threadPath(id), { signal: AbortSignal.timeout(DELETE_MS) });
  }

  async #json(method, path, { body, signal: own } = {}) {
    const signal = AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), own].filter(Boolean));
    return (await this.#request(method, path, { body, signal })).json();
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

/** `entries` are pairs of a key and JSON text. */
export const jsonObject = (entries) =>
  `{${entries.map(([key, json]) => `${JSON.stringify(key)}: ${json}`).join(", ")}}`;

/** A browser would resolve an id that is only dots. The server drops the space after it. */
const segment = (id) => encodeURIComponent(id.replace(/^\.\.?$/, "$& "));
const runPath = (id) => `runs/${segment(id)}`;
const threadPath = (id) => `threads/${segment(id)}`;

const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

const asBytes = (text) =>
  Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

async function detailOf(response) {
  const detail = (await response.json().catch(() => null))?.detail;
  if (!detail) return `the server answered ${response.status}`;
  return typeof detail === "string" ? detail : JSON.stringify(detail);
}
