// The conversation and its controls. This script starts the page, and the others each draw a part of it.

import { Answer, describeComparison } from "./answer.js";
import { describeModel, fitsAlone, readActivity, streamChat } from "./api.js";
import { byId, element, isSmallScreen } from "./dom.js";
import { showMethod } from "./header.js";
import { attachedImages, imageView, listenForImages, setAttachedImages, userMessage } from "./images.js";
import { showHistory } from "./plot.js";
import { load, save } from "./saved.js";
import { chosenSettings, followDefaults, restoreSettings, revealInvalidSetting, settingsToSave } from "./settings.js";
import { closeTree } from "./tree.js";

const PLAIN_LABEL = "without speculation";
const FOLLOWING_PIXELS = 60; // The page follows a growing answer while the reader is this near its end.
const conversation = byId("conversation");
const promptBox = byId("prompt");
// Each turn has the user's `content` and `images`, its `question` element and its `answer`. `compares`
// says that the answer can be repeated without speculation, and `plain` is that repetition once it has ended.
let turns = [];
let model = null; // This is the server's entry in /v1/models.
let running = null; // While an answer is being streamed, this is its AbortController.

function apiKey() {
  return byId("key").value;
}

// Shows an error above the message box. `null` takes the last error away.
function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error?.needsKey) {
    byId("key-row").hidden = false;
    byId("key").focus();
  }
}

// Switches the buttons for an answer that has started, or with `null` for one that has ended.
function setRunning(controller, status = "") {
  running = controller;
  byId("status").textContent = status;
  byId("stop").disabled = !running;
  for (const button of [byId("send"), byId("clear"), ...conversation.querySelectorAll("button")]) {
    button.disabled = Boolean(running);
  }
}

function isNearEnd() {
  return conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight < FOLLOWING_PIXELS;
}

function scrollToEnd() {
  conversation.scrollTop = conversation.scrollHeight;
}

// Fetches and shows the server's method. The server may have been started again with another one, so
// this runs before every answer.
async function connect(signal) {
  model = await describeModel(apiKey(), signal);
  showMethod(model);
  byId("attach").hidden = !model.reads_images;
  showHistory(model.tau_history);
  followDefaults(model.defaults);
}

// Returns the chat's messages up to and including this turn's question.
function messagesUpTo(turn) {
  const messages = [];
  for (const earlierTurn of turns.slice(0, turns.indexOf(turn))) {
    messages.push(userMessage(earlierTurn.content, earlierTurn.images));
    messages.push({ role: "assistant", content: earlierTurn.answer.text });
  }
  messages.push(userMessage(turn.content, turn.images));
  return messages;
}

// Fills `answer`, which is the turn's own answer or its repetition without speculation. Shows any failure.
async function stream(turn, answer) {
  showError(null);
  setRunning(new AbortController(), "Waiting for the first token…");
  try {
    await receive(turn, answer, running.signal);
  } catch (error) {
    answer.update({ reason: answer.record.reason ?? "abort" });
    await reportFailure(turn, error);
  }
  setRunning(null);
  if (model?.learns) connect().catch(() => {}); // This updates the plot of tau.
}

// Sends the request for `answer`, and shows each event as it arrives.
async function receive(turn, answer, signal) {
  await connect(signal);
  const activityBefore = await readActivity(apiKey(), signal);
  const speculate = answer === turn.answer;
  const settings = speculate ? chosenSettings() : turn.answer.record.settings;
  answer.update({
    settings,
    colours: model.colours,
    serverStartedAt: activityBefore.startedAt,
    ranAlone: activityBefore.unfinished === 0,
  });

  const request = { ...settings, speculate, messages: messagesUpTo(turn) };
  for await (const chunk of streamChat(request, apiKey(), signal)) {
    showChunk(answer, chunk);
  }
  if (answer.record.reason === "abort") throw new Error("The server shut down before the answer ended.");

  // The answer ran alone only if no other answer has started or ended in the meantime.
  const activityAfter = await readActivity(apiKey(), signal);
  const endedMeanwhile = activityAfter.ended - activityBefore.ended;
  if (activityAfter.unfinished > 0 || endedMeanwhile !== 1) answer.update({ ranAlone: false });
}

function showChunk(answer, chunk) {
  const wasNearEnd = isNearEnd();
  byId("status").textContent = "Answering…";
  const choice = chunk.choices[0];
  if (choice) answer.add(choice);
  if (choice?.finish_reason) answer.update({ reason: choice.finish_reason });
  if (chunk.usage) answer.update({ usage: chunk.usage });
  if (wasNearEnd) scrollToEnd();
}

// Shows why a turn got no whole answer, unless the user stopped it.
async function reportFailure(turn, error) {
  let shownError = error;
  if (error.isTooLong) {
    try {
      shownError = await explainLength(turn, error);
    } catch (laterError) {
      shownError = laterError;
    }
  }
  if (shownError.name !== "AbortError") showError(shownError);
}

// Returns an Error that says what to do about a prompt that is too long. Starting a new conversation
// helps only if the message would fit in one, so the server is asked whether it would.
async function explainLength(turn, refusal) {
  const isFirstTurn = turn === turns[0];
  const wouldFitAlone = !isFirstTurn && (await fitsAlone(userMessage(turn.content, turn.images).content, apiKey(), running.signal));
  const advice = wouldFitAlone
    ? "This message does not fit after the conversation so far. Choose New conversation, and send it again."
    : "This message is too long for the model, even by itself. Shorten it, and send it again.";
  return new Error(`${advice} (The server says: ${refusal.detail}.)`);
}

// Adds the button that repeats a turn's answer by plain decoding.
function offerComparison(turn) {
  const button = element("button", "compare", "Run without speculation");
  turn.answer.footer.append(button);
  button.addEventListener("click", () => runComparison(turn, button));
}

// Repeats a turn without speculation. If the repetition is stopped, it vanishes and the button stays.
async function runComparison(turn, button) {
  const plain = new Answer(PLAIN_LABEL);
  placeComparison(turn, plain);
  plain.view.scrollIntoView({ block: "nearest" });
  await stream(turn, plain);
  if (plain.record.reason === "abort") {
    if (plain.view.querySelector(".selected")) closeTree();
    plain.view.remove();
    return;
  }

  concludeComparison(turn, plain);
  // The focus moves to the new answer only if it would otherwise be lost with the button.
  if ([button, document.body].includes(document.activeElement)) plain.tokensView.focus();
  button.remove();
  plain.footer.scrollIntoView({ block: "nearest" });
}

function placeComparison(turn, plain) {
  plain.view.classList.add("plain");
  turn.answer.view.after(plain.view);
}

function concludeComparison(turn, plain) {
  turn.plain = plain;
  plain.footer.append(element("p", "verdict", describeComparison(turn.answer, plain)));
}

function addTurn(content, images, answer) {
  const turn = { content, images, answer, question: element("p", "question", content), compares: false, plain: null };
  turn.question.prepend(...images.map((url, index) => imageView(url, `Image ${index + 1}`)));
  if (!turns.length) byId("intro").open = false;
  turns.push(turn);
  conversation.append(turn.question, answer.view);
  return turn;
}

// Returns the text that belongs in the message box: the last message if it got no answer, and then
// whatever has been typed since.
function unsentText() {
  const lastTurn = turns.at(-1);
  const parts = [];
  if (lastTurn && lastTurn.answer.tokens === 0) parts.push(lastTurn.content);
  if (promptBox.value) parts.push(promptBox.value);
  return parts.join("\n\n");
}

// Sends the typed message as a new turn. A turn that gets no token at all is taken back.
async function ask(event) {
  event.preventDefault();
  if (running) return;
  const complaint = revealInvalidSetting();
  if (complaint) {
    showError(new Error(complaint));
    return;
  }
  if (!promptBox.value.trim()) return;

  const turn = addTurn(promptBox.value, attachedImages(), new Answer());
  setAttachedImages([]);
  promptBox.value = "";
  promptBox.focus();
  scrollToEnd();
  await stream(turn, turn.answer);

  if (!turn.answer.tokens) {
    promptBox.value = unsentText();
    setAttachedImages([...turn.images, ...attachedImages()]);
    turns.pop();
    turn.question.remove();
    turn.answer.view.remove();
  } else if (turn.answer.record.reason !== "abort" && model.tree) {
    const wasNearEnd = isNearEnd();
    turn.compares = true;
    offerComparison(turn);
    if (wasNearEnd) scrollToEnd();
  }
}

function startAgain() {
  turns = [];
  closeTree();
  conversation.replaceChildren(byId("intro"));
  showError(null);
  promptBox.focus();
}

// Saves the unsent text, the settings and every answered turn, so that a reload can restore them.
function remember() {
  const answeredTurns = turns.filter((turn) => turn.answer.tokens > 0);
  const savedTurns = answeredTurns.map((turn) => ({
    content: turn.content,
    images: turn.images,
    compares: turn.compares,
    plain: turn.plain?.record,
    ...turn.answer.record,
  }));
  save({ draft: unsentText(), settings: settingsToSave(), turns: savedTurns });
}

// Rebuilds the page from the state that `remember` saved.
function restore({ draft = "", settings, turns: savedTurns = [] }) {
  promptBox.value = draft;
  if (settings) restoreSettings(settings);
  for (const { content, images = [], compares, plain: plainRecord, ...record } of savedTurns) {
    record.reason ??= "abort"; // An answer that had not ended was stopped by the reload.
    const turn = addTurn(content, images, Answer.fromRecord(record));
    turn.compares = compares;
    if (plainRecord) {
      const plain = Answer.fromRecord(plainRecord, PLAIN_LABEL);
      placeComparison(turn, plain);
      concludeComparison(turn, plain);
    } else if (compares) {
      offerComparison(turn);
    }
  }
}

byId("ask").addEventListener("submit", ask);
promptBox.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("ask").requestSubmit();
  }
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  promptBox.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (running) running.abort();
  else closeTree();
});
listenForImages(showError);
byId("clear").addEventListener("click", startAgain);
byId("key").addEventListener("change", () => {
  if (!running) connect().then(() => showError(null), showError);
});
window.addEventListener("focus", () => {
  if (!running) connect().catch(() => {});
});
window.addEventListener("pagehide", remember);
document.addEventListener("visibilitychange", remember); // A phone may drop a hidden tab without notice.

byId("settings").open = !isSmallScreen();
byId("learning").open = !isSmallScreen();
restore(load());
await connect().catch(showError);
// Scrolling comes last, because the header takes more room once `connect` has filled it.
if (turns.length) scrollToEnd();
