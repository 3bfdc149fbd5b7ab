// With `debug`: a run's saved steps, each with its input and output, and its recording.

import { openDialog } from "./dialogs.js";
import { element, setText } from "./dom.js";
import { causeOf } from "./server.js";
import { button, notice } from "./widgets.js";
import * as words from "./words.js";

const KINDS = { model: "Model", tool: "Tool", step: "Step", ask: "Question" };

export async function showSteps(server, runId) {
  const summary = element("p.hint", {}, "Loading");
  const problem = Object.assign(notice("bad"), { role: "alert" });
  const list = element("ol", { ariaLabel: "Steps" });
  const download = async () => {
    setText(problem, "");
    try {
      save(await server.recording(runId), `${runId}.json`);
    } catch (error) {
      setText(problem, `The recording was not downloaded: ${causeOf(error)}.`);
    }
  };
  const buttons = [
    button("button", "Close", () => dialog.close()),
    button("button", "Download the recording", download),
  ];
  const actions = element("div.actions", {}, ...buttons);
  const dialog = openDialog("dialog.steps", "Steps", summary, actions, problem, list);
  try {
    const { status, error, steps } = await server.steps(runId);
    setText(
      summary,
      words.joined(`Run ${runId}`, status, words.count(steps.length, "step"), error),
    );
    for (const step of steps) list.append(element("li", {}, stepView(step)));
  } catch (error) {
    setText(summary, "");
    setText(problem, `The steps cannot be shown: ${causeOf(error)}.`);
  }
}

/** Its texts may be long, so they are added only once it is opened. */
function stepView({
  address,
  kind,
  name,
  node_name: node,
  duration_s,
  usage,
  input,
  output,
  failure,
}) {
  const figures = words.joined(
    duration_s !== null && words.duration(duration_s),
    usage?.tokens && words.tokens(usage),
    usage?.tokens && words.cost(usage.cost_usd),
  );
  const summary = element(
    "summary",
    {},
    element("b", {}, element("bdi", {}, node)),
    " ",
    element("span", {}, `${KINDS[kind] ?? kind} `, element("code", {}, name)),
    " ",
    failure ? element("span.failed", {}, "Failed ") : null,
    element("small", {}, figures),
  );
  const details = element("details", {}, summary);
  const fill = () => {
    const texts = {
      Address: address,
      Input: input ?? "(not saved)",
      Output: output ?? "(it has not ended)",
      ...(failure && { Failure: failure }),
    };
    const rows = Object.entries(texts).flatMap(([label, text]) => [
      element("dt", {}, label),
      element("dd", { dir: "auto" }, words.unmasked(text) || "(no text)"),
    ]);
    details.append(element("dl", {}, ...rows));
  };
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
