// How states, figures and data are put into words.

const STATUSES = {
  ready: ["plain", "Ready"],
  starting: ["live", "Starting"],
  running: ["live", "Running"],
  reconnecting: ["warn", "Reconnecting"],
  waiting: ["warn", "Waiting for you"],
  paused: ["warn", "Paused"],
  stopping: ["warn", "Stopping"],
  completed: ["good", "Completed"],
  approved: ["good", "Approved"],
  denied: ["warn", "Denied"],
  handoff: ["good", "Handed off"],
  warnings: ["warn", "Finished with warnings"],
  partial: ["warn", "Finished with errors"],
  length: ["warn", "Cut off"],
  filtered: ["warn", "Filtered"],
  early: ["warn", "Ended early"],
  cancelled: ["plain", "Stopped"],
  unconfirmed: ["bad", "Stop not confirmed"],
  failed: ["bad", "Failed"],
  lost: ["bad", "Connection lost"],
  forgotten: ["bad", "Gone from the server"],
  refused: ["bad", "Not started"],
};

export const toneAndLabelOf = (status) => STATUSES[status] ?? ["plain", status];

/** What became of a reply, or "" if it ended by itself. */
export function shortfall(finishReason) {
  if (["", "stop", "handoff"].includes(finishReason)) return "";
  if (finishReason === "length") return "was cut off at the model's token limit";
  if (finishReason === "content_filter") return "was stopped by the provider's content filter";
  return `ended early, and the provider says "${finishReason}"`;
}

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Three significant digits at least, so that no cost looks like none. */
export function cost(dollars) {
  if (dollars === null || dollars === undefined) return "";
  const digits = dollars > 0 ? 2 - Math.floor(Math.log10(dollars)) : 2;
  const maximumFractionDigits = Math.min(Math.max(digits, 2), 20);
  return `$${dollars.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits })}`;
}

export const tokens = (usage) =>
  `${usage.estimated ? "about " : ""}${count(usage.tokens, "token")}`;

export function tokensInAndOut(usage) {
  const [input, output] = [usage.input_tokens, usage.output_tokens];
  return `${input.toLocaleString("en")} in, ${output.toLocaleString("en")} out`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function size(bytes) {
  if (bytes < 1000) return count(bytes, "byte");
  return bytes < 999_500 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** Spells out the characters that reverse text, with which one thing can pass for another. */
export const unmasked = (text) =>
  text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

/** A reviver that keeps each number's digits. A browser that cannot marks a long one as rounded. */
export function exactNumbers(_key, value, context) {
  if (typeof value !== "number") return value;
  if (JSON.rawJSON) return JSON.rawJSON(context.source);
  return Math.abs(value) > Number.MAX_SAFE_INTEGER ? `about ${value}` : value;
}

/** A call's arguments as names and texts. Each number keeps the digits that the model wrote. */
export function argumentsOf(json) {
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
  if (!JSON.rawJSON) return [["arguments", unmasked(json)]]; // an approver must see every digit
  try {
    const entries = Object.entries(JSON.parse(json, exactNumbers) ?? {});
    return entries.map(([name, value]) => [unmasked(name), unmasked(asText(value))]);
  } catch {
    return [["arguments", unmasked(json)]];
  }
}
