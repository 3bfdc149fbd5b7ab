// What follows the "#": "thread/ID" or "local/ID" for a conversation, "inbox", or "" for a new one.

export const INBOX = "inbox";

export const threadAddress = (id) => `thread/${id}`;

/** The id of the server's thread, or `null` if the browser keeps that conversation. */
export const threadIn = (address) => address.match(/^thread\/(.+)/s)?.[1] ?? null;

export const linkTo = (address) => `#${encodeURIComponent(address).replace("%2F", "/")}`;

export function currentAddress() {
  const typed = location.hash.slice(1).replace(/\/$/, "");
  try {
    return decodeURIComponent(typed).trim();
  } catch {
    return typed;
  }
}

/** With `replaces`, Back does not return to the address before. */
export function setAddress(address, { replaces = false } = {}) {
  const url = address ? linkTo(address) : location.pathname + location.search;
  if (address !== currentAddress()) history[replaces ? "replaceState" : "pushState"](null, "", url);
}
