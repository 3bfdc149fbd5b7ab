// What the scripts need of the server under test, whose address is their first argument.

import assert from "node:assert/strict";
import process from "node:process";

export const [url, ...options] = process.argv.slice(2);

export const getJson = async (path) => (await fetch(url + path)).json();

/** While the gate is closed, a reply to `hold` stops after its first token. */
export const gate = (state) => fetch(`${url}/gate/${state}`);

export async function until(condition) {
  for (const end = Date.now() + 20_000; !(await condition()); ) {
    assert.ok(Date.now() < end, `gave up waiting for ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
}

export async function turnsOf(thread) {
  const { turns } = await getJson(`/threads/${thread}`);
  return turns.map((turn) => `${turn.status}: ${turn.messages[0].content}`);
}

export async function approveAsManager(thread) {
  const { run_id, pending } = (await getJson(`/threads/${thread}`)).turns.at(-1);
  const response = await fetch(`${url}/runs/${run_id}/answers`, {
    method: "POST",
    headers: { "content-type": "application/json", "x-user": "boss" },
    body: JSON.stringify({ call_id: pending[0].call_id, answer: true }),
  });
  assert.equal(response.status, 202);
}
