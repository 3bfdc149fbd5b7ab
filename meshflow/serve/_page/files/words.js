// How states, figures and data are put into words.

const STATUSES = {
  ready: ["plain", "Ready"],
  queued: ["plain", "Queued"],
  writing: ["live", "Writing"],
  starting: ["live", "Starting"],
  running: ["live", "Running"],
  reconnecting: ["warn", "Reconnecting"],
  waiting: ["warn", "Waiting for you"],
  undecided: ["warn", "Waiting for someone else"],
  paused: ["warn", "Paused"],
  stopping: ["warn", "Stopping"],
  completed: ["good", "Completed"],
  approved: ["good", "Approved"],
  denied: ["warn", "Denied"],
  withdrawn: ["plain", "Withdrawn"],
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

/** Two sizes to compare, in bytes if they would otherwise look alike. */
export const sizes = (one, other) =>
  [one, other].map(size(one) === size(other) ? (bytes) => count(bytes, "byte") : size);

const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const DATE = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

/** Both times are in seconds. */
export function ago(time, now) {
  const minutes = Math.floor((now - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return (minutes < 300 * 24 * 60 ? DAY : DATE).format(time * 1000);
}

/** At most three of `names`, each once. */
export function listed(names) {
  const [...all] = new Set(names);
  const shown = all.length > 3 ? [...all.slice(0, 2), `${all.length - 2} more`] : all;
  return new Intl.ListFormat("en").format(shown);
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

/**
 * A call's arguments, each with its `name`, `json` and `text`, and whether it `isString`. Numbers
 * keep the digits that the model wrote. Where they cannot, this gives `null`.
 */
export function argumentsOf(json) {
  if (!JSON.rawJSON) return null;
  try {
    return Object.entries(JSON.parse(json, exactNumbers) ?? {}).map(([name, value]) => {
      const [isString, own] = [typeof value === "string", JSON.stringify(value, null, 2)];
      return { name, json: own, text: isString ? value : own, isString };
    });
  } catch {
    return null;
  }
}
