// The conversation and its controls. This script starts the page, and the others each draw a part of it.

import { Answer, describeComparison } from "./answer.js";
import { describeModel, fitsAlone, readActivity, streamChat } from "./api.js";
import { byId, element, isSmallScreen } from "./dom.js";
import { showMethod } from "./header.js";
import { showHistory } from "./plot.js";
import { load, save } from "./saved.js";
import { chosenSettings, followDefaults, restoreSettings, revealInvalidSetting, settingsToSave } from "./settings.js";
import { closeTree } from "./tree.js";

const PLAIN_LABEL = "without speculation";
const FOLLOWING_PIXELS = 60; // The page follows a growing answer while the reader is this near its end.
const conversation = byId("conversation");
const promptBox = byId("prompt");
// Each turn has the user's `content` and its `answer`. It `compares` if that answer can be repeated
// without speculation, and has the `plain` answer once it has been.
let turns = [];
let model = null;
let running = null; // The AbortController of the answer that is being streamed.

function apiKey() {
  return byId("key").value;
}

// `null` takes the last error away.
function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error?.needsKey) {
    byId("key-row").hidden = false;
    byId("key").focus();
  }
}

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

// The server may have been started again with another method, so this runs before every answer.
async function connect(signal) {
  model = await describeModel(apiKey(), signal);
  showMethod(model);
  showHistory(model.tau_history);
  followDefaults(model.defaults);
}

function messagesUpTo(turn) {
  const earlier = turns.slice(0, turns.indexOf(turn)).flatMap(({ content, answer }) => [
    { role: "user", content },
    { role: "assistant", content: answer.text },
  ]);
  return [...earlier, { role: "user", content: turn.content }];
}

// Asks for a turn's own answer, or for its repetition without speculation, and shows any failure.
async function stream(turn, answer) {
  showError(null);
  setRunning(new AbortController(), "Waiting for the first token…");
  try {
    await receive(turn, answer, running.signal);
  } catch (error) {
    answer.update({ reason: answer.record.reason ?? "abort" });
    const explained = error.isTooLong ? await explainLength(turn, error).catch((failure) => failure) : error;
    if (explained.name !== "AbortError") showError(explained);
  }
  setRunning(null);
  if (model?.learns) connect().catch(() => {});
}

async function receive(turn, answer, signal) {
  await connect(signal);
  const before = await readActivity(apiKey(), signal);
  const speculate = answer === turn.answer;
  const settings = speculate ? chosenSettings() : turn.answer.record.settings;
  answer.update({ settings, colours: model.colours, serverStartedAt: before.startedAt, ranAlone: !before.unfinished });

  const request = { ...settings, speculate, messages: messagesUpTo(turn) };
  for await (const { choices: [choice], usage } of streamChat(request, apiKey(), signal)) {
    const follows = isNearEnd();
    byId("status").textContent = "Answering…";
    if (choice) answer.add(choice);
    if (choice?.finish_reason) answer.update({ reason: choice.finish_reason });
    if (usage) answer.update({ usage });
    if (follows) scrollToEnd();
  }
  if (answer.record.reason === "abort") throw new Error("The server shut down before the answer ended.");

  const after = await readActivity(apiKey(), signal);
  if (after.unfinished || after.ended !== before.ended + 1) answer.update({ ranAlone: false });
}

// A new conversation helps only if the message would fit in one, so the server is asked about that.
async function explainLength(turn, refusal) {
  const isMessageTooLong = turn === turns[0] || !(await fitsAlone(turn.content, apiKey(), running.signal));
  const advice = isMessageTooLong
    ? "This message is too long for the model, even by itself. Shorten it, and send it again."
    : "This message does not fit after the conversation so far. Choose New conversation, and send it again.";
  return new Error(`${advice} (The server says: ${refusal.detail}.)`);
}

function offerComparison(turn) {
  const button = element("button", "compare", "Run without speculation");
  turn.answer.footer.append(button);
  button.addEventListener("click", async () => {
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
    // The focus moves on only if it would otherwise be lost with the button.
    if ([button, document.body].includes(document.activeElement)) plain.tokensView.focus();
    button.remove();
    plain.footer.scrollIntoView({ block: "nearest" });
  });
}

function placeComparison(turn, plain) {
  plain.view.classList.add("plain");
  turn.answer.view.after(plain.view);
}

function concludeComparison(turn, plain) {
  turn.plain = plain;
  plain.footer.append(element("p", "verdict", describeComparison(turn.answer, plain)));
}

function addTurn(content, answer) {
  const turn = { content, answer, question: element("p", "question", content), compares: false, plain: null };
  if (!turns.length) byId("intro").open = false;
  turns.push(turn);
  conversation.append(turn.question, answer.view);
  return turn;
}

// A message that got no answer goes back into the box, before whatever has been typed since.
function unsentText() {
  const last = turns.at(-1);
  const unanswered = last && !last.answer.tokens ? last.content : "";
  return [unanswered, promptBox.value].filter(Boolean).join("\n\n");
}

async function ask(event) {
  event.preventDefault();
  if (running) return;
  const complaint = revealInvalidSetting();
  if (complaint) return showError(new Error(complaint));
  if (!promptBox.value.trim()) return;

  const turn = addTurn(promptBox.value, new Answer());
  promptBox.value = "";
  promptBox.focus();
  scrollToEnd();
  await stream(turn, turn.answer);
  if (!turn.answer.tokens) {
    promptBox.value = unsentText();
    turns.pop();
    turn.question.remove();
    turn.answer.view.remove();
  } else if (turn.answer.record.reason !== "abort" && model.tree) {
    const follows = isNearEnd();
    turn.compares = true;
    offerComparison(turn);
    if (follows) scrollToEnd();
  }
}

function startAgain() {
  turns = [];
  closeTree();
  conversation.replaceChildren(byId("intro"));
  showError(null);
  promptBox.focus();
}

function remember() {
  const savedTurns = turns
    .filter((turn) => turn.answer.tokens)
    .map(({ content, compares, answer, plain }) => ({ content, compares, plain: plain?.record, ...answer.record }));
  save({ draft: unsentText(), settings: settingsToSave(), turns: savedTurns });
}

function restore({ draft = "", settings, turns: savedTurns = [] }) {
  promptBox.value = draft;
  if (settings) restoreSettings(settings);
  for (const { content, compares, plain: plainRecord, ...record } of savedTurns) {
    // The reload has stopped an answer that had not ended.
    const turn = addTurn(content, Answer.fromRecord({ ...record, reason: record.reason ?? "abort" }));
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
if (turns.length) scrollToEnd(); // This waits for the header, which takes room once it is filled.
