// Connects the parts.
//
//   server.js, storage.js            requests to the App; what the browser keeps
//   conversation.js                  the turns, and what is sent
//   turn.js, pending_calls.js        following and stopping a run; answering it
//   work.js, chunk_log.js            a run's chunks as a tree, and as they are stored
//   composer.js                      the form
//   screen.js, *_view.js             the elements that show all of the above
//   notices.js, words.js             the sentences and figures in those elements
//   auto_scroll.js                   keeping the live part in view
//   dom.js, widgets.js               building and updating elements

import { Composer } from "./composer.js";
import { Conversation, NodeChanged } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { Screen } from "./screen.js";
import { causeOf, Server } from "./server.js";

const server = new Server(askForToken);
const composer = new Composer({
  onSubmit: () => send(() => composer.submit((message) => conversation.send(message))),
  onEdit: clearProblem,
  onProblem: showProblem,
});
const screen = new Screen(server, {
  onRetry: ({ record: { task, inputs, files } }) =>
    send(() => conversation.send({ task, inputs, files })),
  onIdle: () => composer.focus(),
});

let conversation = null;
let isSending = false;

function showProblem(text) {
  setText(byId("problem"), text);
}

function clearProblem() {
  showProblem("");
  screen.wasRefused = false;
  screen.schedule();
}

function askForToken(hadOne) {
  const wrong = "That token is wrong. Enter it again, without any quotes around it.";
  setText(byId("login-prompt"), hadOne ? wrong : "This server needs a token.");
  if (!byId("login").hidden) return; // the reader may be typing one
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
    const onChange = (turn) => screen.schedule(turn);
    conversation?.close();
    conversation = new Conversation(server, node, { onChange, onProblem: showProblem });
    screen.show(conversation);
    composer.show(node);
  }
  composer.focus();
  await conversation.load();
  return true;
}

/** `start` sends a message, or throws a sentence that says why it could not. */
async function send(start) {
  if (isSending) return;
  if (conversation?.isBusy) return showProblem("Wait for the run to end first, or press Stop.");
  isSending = true;
  clearProblem();
  try {
    screen.wasRefused = !(conversation || (await connect()));
    if (!screen.wasRefused) await start();
    screen.follow();
  } catch (error) {
    screen.wasRefused = Boolean(error.message);
    showProblem(error.message);
    if (error instanceof NodeChanged) await connect();
  } finally {
    isSending = false;
    screen.schedule();
  }
}

byId("stop").addEventListener("click", () => {
  clearProblem();
  conversation?.stop();
});
byId("new").addEventListener("click", () => {
  clearProblem();
  conversation?.clear();
  composer.focus();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  server.useToken(byId("token").value);
  byId("token").select();
  clearProblem();
  connect();
});

// A browser may keep a page that was left, and with it the connection to its run.
addEventListener("pagehide", () => conversation?.close());
addEventListener("pageshow", (event) => event.persisted && location.reload());

connect();
