// Connects the parts.
//
//   server.js, events.js, storage.js     requests to the App; what the browser keeps
//   workspace.js, address.js             one user's conversations with one node; their addresses
//   catalog.js, inbox.js                 the list of those; the calls that wait for this user
//   conversation.js                      the turns of one, and their order
//     thread.js, saved_turn.js             if the server keeps it
//     local_conversation.js, history.js    if the browser does
//   turn.js, starting.js, stops.js       starting, following and stopping a run
//   pending_calls.js, steering.js        answering it; sending messages to it
//   work.js, work_parts.js, chunk_log.js its chunks as a tree, and as they are stored
//   composer.js, crew_inputs.js          the form for the next message
//   draft.js, photos.js                  its text and files
//   actions.js, dialogs.js               editing, retrying, renaming and deleting, and asking first
//   screen.js, *_view.js                 the elements that show all of the above,
//   work_panel.js, question_list.js      and two parts that hold several of those
//   notices.js, words.js                 the sentences and figures in those elements
//   auto_scroll.js, nearby.js            keeping the live part in view; loading what is near
//   dom.js, widgets.js, token_form.js    building and updating elements

import { edit, regenerate, remove, rename, tryAgain } from "./actions.js";
import { currentAddress, INBOX, setAddress } from "./address.js";
import { Composer } from "./composer.js";
import { byId, setText } from "./dom.js";
import { takeOrphanedEdits } from "./edit_view.js";
import { converses } from "./history.js";
import { closeDrawer } from "./list_view.js";
import { Screen } from "./screen.js";
import { causeOf, Server } from "./server.js";
import { showSteps } from "./steps_view.js";
import { draftFiles } from "./storage.js";
import { TokenForm } from "./token_form.js";
import { identityOf, NodeChanged, Workspace } from "./workspace.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 15_000;

const tokenForm = new TokenForm((token) => {
  server.useToken(token);
  clearProblem();
  connect();
});
const server = new Server((hadOne) => tokenForm.show(hadOne));
const composer = new Composer({ onSend: () => attempt(send), onEdit: clearProblem });
const screen = new Screen({
  focusBox: () => composer.focus(),
  reuse(message) {
    composer.takeBack(address, message);
    composer.focus();
  },
  cancel: (turn) => workspace.current.stop([turn]),
  edit: (turn, message) => redo(edit, turn, message),
  tryAgain: (turn) => redo(tryAgain, turn),
  regenerate: (turn) => redo(regenerate, turn),
  showSteps: (turn) => showSteps(server, turn.record.runId),
  rename: (entry) => rename(workspace, entry),
  async delete(entry) {
    if (!(await remove(workspace, entry))) return;
    closeDrawer();
    composer.focus();
  },
  loadMore: () =>
    workspace.catalog
      .loadMore()
      .catch((error) => showProblem(`The list cannot be read: ${causeOf(error)}.`)),
});

let workspace = null;
/** That of the conversation in view, or beneath the inbox. It is "" until that has a turn. */
let address = "";
let isSending = false;
let polledAt = 0;

function showProblem(text) {
  setText(byId("problem"), text);
}

function clearProblem() {
  showProblem("");
  screen.wasRefused = false;
  screen.schedule();
}

/** Asks what is served, and opens the conversation. Returns whether the server would say. */
async function connect() {
  let node;
  try {
    node = await server.describeNode();
  } catch (error) {
    if (!error.isAboutToken) showProblem(`The page cannot start: ${causeOf(error)}.`);
    return false;
  }
  tokenForm.hide();
  if (workspace && identityOf(node) === identityOf(workspace.node)) {
    workspace.current.reconnect();
  } else {
    workspace?.close();
    workspace = new Workspace(server, node, { onChange, onProblem: showProblem, onReturn });
    composer.showNode(node);
    screen.show(workspace);
    open();
    await workspace.catalog.loadKept();
  }
  if (document.activeElement.matches("body, #token")) composer.focus();
  workspace.poll();
  return true;
}

/** Shows what the browser's address names. */
function navigate() {
  screen.showsInbox = currentAddress() === INBOX;
  if (!screen.showsInbox) address = currentAddress();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  composer.showDraftOf(address);
  clearProblem();
  if (workspace && !screen.showsInbox) open();
  if (screen.showsInbox) workspace?.poll();
}

function open() {
  const conversation = workspace.open(address);
  if (conversation.isLoaded) return;
  conversation.load().catch((error) => {
    if (conversation === workspace.current)
      showProblem(`It cannot be opened yet: ${causeOf(error)}.`);
  });
}

function onChange(turn) {
  screen.schedule(turn);
  if (!turn) queueMicrotask(keepAddress);
}

/** A conversation has an address for as long as it has turns. What has been typed goes along. */
function keepAddress() {
  const { current, isClosed } = workspace;
  if (isClosed) return;
  const isUnknown = current.isLoaded && !current.isNew && !current.turns.length;
  if (isUnknown && !byId("problem").textContent) {
    showProblem("There is no such conversation. It may have been deleted, or be another user's.");
  }
  if (current.isLoaded) {
    for (const message of takeOrphanedEdits(current)) composer.takeBack(address, message);
  }
  if (isUnknown || current.isClosed) workspace.open("");
  const { isNew, turns, address: own } = workspace.current;
  const wanted = isNew && !turns.length ? "" : own;
  if (wanted === address) return;
  address = wanted;
  composer.showDraftOf(address, { carries: true });
  if (!screen.showsInbox) setAddress(address, { replaces: true });
}

/** The `messages` of `conversation` have started no run. */
function onReturn(conversation, messages, error) {
  const own = conversation.turns.length ? conversation.address : "";
  const isInView = conversation === workspace.current;
  for (const message of messages.toReversed()) composer.takeBack(isInView ? address : own, message);
  if (error) refuse(error);
}

function refuse(error) {
  screen.wasRefused = true;
  showProblem(error.message);
  if (error instanceof NodeChanged) connect();
}

/** `act` sends something and returns whether it did, or throws a sentence that says why not. */
async function attempt(act) {
  if (isSending) return;
  isSending = true;
  clearProblem();
  try {
    screen.wasRefused = !(workspace || (await connect()));
    if (!screen.wasRefused && (await act())) screen.follow();
  } catch (error) {
    refuse(error);
  } finally {
    isSending = false;
    screen.schedule();
  }
}

async function send() {
  // Every turn of a thread has the earlier ones as history, which such a Crew's runs must not.
  const { current } = workspace;
  if (!(converses(workspace.node) || current.sendsHistory) && current.turns.length) {
    history.pushState(null, "");
    workspace.open("");
    keepAddress();
  }
  const conversation = workspace.current;
  await composer.submit((message, onTaken) => conversation.send(message, onTaken));
  return true;
}

function redo(action, turn, ...more) {
  return attempt(async () => {
    const isDone = await action(workspace.current, turn, ...more);
    if (isDone) composer.focus();
    return isDone;
  });
}

function poll() {
  const isDue = !document.hidden || performance.now() - polledAt > HIDDEN_POLL_MS;
  if (!(workspace && isDue) || tokenForm.isShown) return;
  polledAt = performance.now();
  workspace.poll();
  screen.schedule(); // for the times in the list and the inbox
}

byId("stop").addEventListener("click", () => {
  clearProblem();
  workspace?.current.stop();
});
byId("new").addEventListener("click", () => {
  setAddress("");
  navigate();
  // The inbox hides the box until the next frame.
  document.body.classList.remove("at-inbox");
  composer.focus();
});
byId("adopt").addEventListener("click", () => {
  workspace.current.adopt();
  clearProblem();
  composer.focus();
});

addEventListener("popstate", navigate);
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MS);
// A browser may keep a page that was left, and with it the connection to its run.
addEventListener("pagehide", () => workspace?.close());
addEventListener("pageshow", (event) => event.persisted && location.reload());

navigate();
connect();
draftFiles.deleteOld();
