// Connects the parts, and paints.
//
//   server.js, storage.js         requests to the App; IndexedDB
//   conversation.js, turn.js      what is sent; following, stopping and answering a run
//   work.js, chunk_log.js         a run's chunks as a tree, and as they are stored
//   composer.js, *_view.js        the form; the elements that show all of the above

import { AutoScroll } from "./auto_scroll.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, memoize, setChildren, setEnabled, setText } from "./dom.js";
import { causeOf, Server } from "./server.js";
import { TurnView } from "./turn_view.js";
import { showStatus } from "./words.js";

// However fast tokens come, they are painted at most this often. The timeline moves more slowly.
const PAINT_MS = 40;
const TICK_MS = 250;

const server = new Server(askForToken);
const composer = new Composer({ onSubmit: send, onProblem: showProblem });
const autoScroll = new AutoScroll(byId("scroller"), schedulePaint);
const changedTurns = new Set();
const viewOf = memoize(
  (turn) => new TurnView(turn, conversation.node, { onChange: schedulePaint, onAnswered }),
);

let conversation = null;
let isSending = false;
let wasRefused = false;
let isPaintScheduled = false;
let lastTurn = null;
let tick = null;

function showProblem(text) {
  setText(byId("problem"), text);
}

function askForToken(hadOne) {
  const wrong = "That token is wrong. Enter it again, without any quotes around it.";
  setText(byId("login-prompt"), hadOne ? wrong : "This server needs a token.");
  byId("login").hidden = false;
  byId("token").select();
  byId("token").focus();
}

/** Asks what is served, and opens its conversation. Returns whether the server would say. */
async function connect() {
  let node;
  try {
    node = await server.describeNode();
  } catch (error) {
    if (!error.isAboutToken) showProblem(`The page cannot start: ${causeOf(error)}.`);
    return false;
  }
  byId("login").hidden = true;
  if (node.conversation !== conversation?.node.conversation) {
    conversation?.close();
    conversation = new Conversation(server, node, {
      onChange: schedulePaint,
      onProblem: showProblem,
    });
    showNode(node);
  }
  await conversation.load();
  return true;
}

function showNode(node) {
  document.title = `${node.name} · meshflow`;
  setText(byId("name"), node.name);
  setText(byId("kind"), node.kind);
  setText(byId("invitation"), `Try ${node.name}`);
  composer.show(node);
  composer.focus();
}

async function send() {
  if (isSending || conversation?.isBusy) return;
  isSending = true;
  showProblem("");
  try {
    wasRefused = !(conversation || (await connect()));
    if (!wasRefused) await composer.submit((message) => conversation.send(message));
    autoScroll.resume();
  } catch (error) {
    wasRefused = true;
    showProblem(error.message);
  } finally {
    isSending = false;
    schedulePaint();
  }
}

/** The form that had the focus is going. Another call's Approve must not take its place. */
function onAnswered() {
  composer.focus();
  autoScroll.resume();
  schedulePaint();
}

function schedulePaint(changedTurn = null) {
  if (changedTurn) changedTurns.add(changedTurn);
  if (isPaintScheduled) return;
  isPaintScheduled = true;
  setTimeout(() => requestAnimationFrame(paint), PAINT_MS);
}

function paint() {
  const turns = conversation?.turns ?? [];
  const last = turns.at(-1);
  isPaintScheduled = false;
  for (const turn of turns) {
    if (changedTurns.has(turn) || last !== lastTurn) {
      viewOf(turn).update({ now: server.now, isLast: turn === last });
    }
  }
  changedTurns.clear();
  lastTurn = last;
  setChildren(
    byId("turns"),
    turns.map((turn) => viewOf(turn).element),
  );
  byId("welcome").hidden = !conversation?.isLoaded || turns.length > 0;
  paintControls(last);
  if (last) autoScroll.show(viewOf(last).element, viewOf(last).focalPoint);
  clearTimeout(tick);
  if (last?.isActive && !last.work.isPaused) tick = setTimeout(schedulePaint, TICK_MS, last);
}

function paintControls(last) {
  const isBusy = Boolean(conversation?.isBusy);
  let status = wasRefused ? "refused" : (last?.status ?? "ready");
  if (isBusy) status = conversation.turns.findLast((turn) => turn.isActive)?.status ?? "starting";
  showStatus(byId("status"), status);
  setEnabled(byId("stop"), isBusy);
  setEnabled(byId("send"), !isBusy);
  const view = last && viewOf(last);
  const isAway = last && !autoScroll.isOn && !autoScroll.isInView(view.landmark);
  byId("follow").hidden = !isAway;
  setText(byId("follow"), isBusy ? "Follow the run" : "Go to the answer");
}

byId("stop").addEventListener("click", () => conversation?.stop());
byId("new").addEventListener("click", () => {
  wasRefused = false;
  showProblem("");
  conversation?.clear();
  composer.focus();
});
byId("follow").addEventListener("click", () => {
  autoScroll.resume();
  byId("scroller").focus({ preventScroll: true });
  schedulePaint();
});
byId("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  server.useToken(byId("token").value);
  showProblem("");
  if (await connect()) composer.focus();
});

// A browser may keep a page that was left, and with it the connection to its run.
addEventListener("pagehide", () => conversation?.close());
addEventListener("pageshow", (event) => event.persisted && location.reload());

paint();
connect();
