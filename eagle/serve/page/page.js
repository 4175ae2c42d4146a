// The conversation and its controls.

import { Answer, element, fitPath } from "./answer.js";
import { describeModel, streamChat } from "./api.js";
import { load, save } from "./saved.js";

const SETTINGS = ["temperature", "top_p", "max_tokens", "seed"];
const $ = (id) => document.getElementById(id);
const conversation = $("conversation");
const roundHint = $("round-summary").textContent;
let turns = []; // Each has the user's `content`, its `answer`, and the `settings` that it was asked with.
let model = null;
let running = null; // The AbortController of the answer that is being streamed.

function showError(error) {
  const advice = turns.length > 1
    ? "This conversation has filled the model's context. Choose New conversation, and send your message again."
    : "This message is too long for the model. Shorten it, and send it again.";
  $("error").textContent = error?.isTooLong ? advice : (error?.message ?? "");
  $("error").hidden = !error;
  if (error?.needsKey) {
    $("key-row").hidden = false;
    $("key").focus();
  }
}

function setRunning(controller, status = "") {
  running = controller;
  $("status").textContent = status;
  $("stop").disabled = !running;
  for (const button of [$("send"), $("clear"), ...conversation.querySelectorAll("button")]) {
    button.disabled = Boolean(running);
  }
}

// The server may have been started again with another method, so this runs before every answer.
async function connect(signal) {
  const before = model?.defaults ?? {};
  model = await describeModel($("key").value, signal);
  const method = model.tree ? `${model.drafter}, ${model.tree}` : "plain decoding";
  $("method").textContent = `${model.id} · ${method}${model.lossy ? " · lossy when sampling" : ""}`;
  showLearning(model);
  const sources = Object.entries(model.colours).filter(([name]) => model.tree || name === "target");
  $("legend").replaceChildren(...sources.map(([name, colour]) => element("span", colour, name === "target" ? "the target" : name)));
  for (const [name, value] of Object.entries(model.defaults)) {
    if (!(name in before) ? $(name).value === "" : $(name).value === String(before[name])) $(name).value = value;
  }
}

function showLearning({ learns, tau_over_time: taus }) {
  $("learning").hidden = !learns;
  if (!learns) return;
  const [low, high] = [Math.min(...taus), Math.max(...taus)];
  const points = taus.map((tau, n) => `${(120 * n) / (taus.length - 1 || 1)},${22 - (20 * (tau - low)) / (high - low || 1)}`);
  $("tau-line").setAttribute("points", points.join(" "));
  const course = taus.length > 1 ? `tau from ${taus[0].toFixed(2)} to ${taus.at(-1).toFixed(2)}` : "tau is plotted after eight answers";
  $("tau-course").textContent = `Learning from its traffic, so only accepted drafts are shown · ${course}`;
}

function requestFor(turn) {
  const messages = turns.slice(0, turns.indexOf(turn) + 1).flatMap(({ content, answer }) => [
    { role: "user", content },
    { role: "assistant", content: answer.text },
  ]);
  return { ...turn.settings, messages: messages.slice(0, -1) };
}

// Returns the answer's finish reason. `request` makes the body once the server's defaults are known.
async function stream(answer, request) {
  showError(null);
  setRunning(new AbortController(), "Waiting for the first token…");
  conversation.scrollTop = conversation.scrollHeight;
  let reason = "abort";
  try {
    await connect(running.signal);
    answer.begin(model.colours);
    for await (const choice of streamChat(request(), $("key").value, running.signal)) {
      const follows = conversation.scrollHeight - conversation.scrollTop < conversation.clientHeight + 60;
      $("status").textContent = "Answering…";
      answer.add(choice);
      reason = choice.finish_reason ?? reason;
      if (follows) conversation.scrollTop = conversation.scrollHeight;
    }
    if (reason === "abort") throw new Error("The server shut down before the answer ended.");
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  }
  answer.showFigures(reason);
  setRunning(null);
  if (model?.learns) connect().catch(() => {});
  return reason;
}

function settings() {
  const given = SETTINGS.filter((name) => $(name).value !== "");
  // A comparison must draw the same tokens, so the seed is always chosen here.
  const seed = Math.floor(Math.random() * 2 ** 31);
  return { seed, ...Object.fromEntries(given.map((name) => [name, Number($(name).value)])) };
}

function offerComparison(turn) {
  const { answer } = turn;
  const button = element("button", "compare", "Run without speculation");
  answer.footer.append(button);
  button.addEventListener("click", async () => {
    const plain = new Answer({}, "without speculation");
    answer.view.after(plain.view);
    const reason = await stream(plain, () => ({ ...requestFor(turn), speculate: false }));
    if (reason === "abort") return plain.view.remove();
    const text = plain.text === answer.text ? "the same text" : "a different text";
    plain.footer.append(` · ${text} · speculation ran at ${(answer.speed / plain.speed).toFixed(2)}x`);
    // The focus moves on only if it would otherwise be lost with the button.
    if ([button, document.body].includes(document.activeElement)) plain.tokensView.focus();
    button.remove();
  });
}

function addTurn(content, answer) {
  const turn = { content, answer, question: element("p", "question", content), reason: "abort" };
  turns.push(turn);
  conversation.append(turn.question, answer.view);
  return turn;
}

// A message that got no answer goes back into the box, before whatever has been typed since.
function unsent() {
  const last = turns.at(-1);
  return [last && !last.answer.tokens ? last.content : "", $("prompt").value].filter(Boolean).join("\n\n");
}

async function ask(event) {
  event.preventDefault();
  if (running || !$("prompt").value.trim()) return;
  const turn = addTurn($("prompt").value, new Answer({}));
  $("prompt").value = "";
  $("prompt").focus();
  turn.reason = await stream(turn.answer, () => requestFor(Object.assign(turn, { settings: settings() })));
  if (!turn.answer.tokens) {
    $("prompt").value = unsent();
    turns.pop();
    turn.question.remove();
    turn.answer.view.remove();
  } else if (turn.reason !== "abort" && model.tree) {
    turn.compares = true;
    offerComparison(turn);
  }
}

function remember() {
  const answered = turns.filter((turn) => turn.answer.tokens);
  save({
    draft: unsent(),
    turns: answered.map(({ content, settings, reason, compares, answer: { colours, choices, seconds } }) => (
      { content, settings, reason, compares, colours, choices, seconds }
    )),
  });
}

function restore({ draft = "", turns: stored = [] }) {
  $("prompt").value = draft;
  for (const { content, colours, choices, seconds, ...rest } of stored) {
    const turn = Object.assign(addTurn(content, new Answer(colours)), rest);
    for (const choice of choices) turn.answer.add(choice);
    turn.answer.seconds = seconds;
    turn.answer.showFigures(turn.reason);
    if (turn.compares) offerComparison(turn);
  }
  if (stored.length) conversation.scrollTop = conversation.scrollHeight;
}

$("ask").addEventListener("submit", ask);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("ask").requestSubmit();
  }
});
$("stop").addEventListener("click", () => {
  running?.abort();
  $("prompt").focus();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("clear").addEventListener("click", () => {
  turns = [];
  conversation.replaceChildren($("intro"));
  $("round-summary").textContent = roundHint;
  $("round-tree").replaceChildren();
  showError(null);
  $("prompt").focus();
});
$("key").addEventListener("change", () => running || connect().then(() => showError(null), showError));
window.addEventListener("focus", () => running || connect().catch(() => {}));
window.addEventListener("resize", fitPath);
window.addEventListener("pagehide", remember);
document.addEventListener("visibilitychange", remember); // A phone may drop a hidden tab without notice.
$("settings").open = !matchMedia("(max-width: 46rem), (max-height: 30rem)").matches;
restore(load());
connect().catch(showError);
