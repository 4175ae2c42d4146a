// The conversation and its controls.

import { Answer, element } from "./answer.js";
import { describeModel, streamChat } from "./api.js";

const $ = (id) => document.getElementById(id);
const conversation = $("conversation");
const emptyNote = $("empty");
const roundHint = $("round-summary").textContent;
let messages = [];
let model = null;
let running = null; // The AbortController of the answer that is being streamed.

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
  if (error?.status === 401) {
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

async function connect() {
  model = await describeModel($("key").value);
  const drafters = model.tree ? model.drafter.split("+") : [];
  const others = drafters.filter((name) => name !== "lookup");
  const method = model.tree ? `${model.drafter}, ${model.tree}` : "plain decoding";
  $("method").textContent = `${model.id} · ${method}${model.lossy ? " · lossy when sampling" : ""}`;
  $("legend-lookup").hidden = !drafters.includes("lookup");
  $("legend-head").hidden = !others.length;
  $("legend-head").textContent = others.join(", ");
  for (const [name, value] of Object.entries(model.defaults)) $(name).value ||= value;
}

// Returns whether the answer ran to its end.
async function stream(answer, body) {
  showError(null);
  setRunning(new AbortController(), "Waiting for the first token…");
  conversation.scrollTop = conversation.scrollHeight;
  let reason = "abort";
  try {
    if (!model) await connect();
    for await (const choice of streamChat(body, $("key").value, running.signal)) {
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
  return reason !== "abort";
}

function settings() {
  const given = ["temperature", "top_p", "max_tokens", "seed"].filter((name) => $(name).value !== "");
  // A comparison must draw the same tokens, so the seed is always chosen here.
  const seed = Math.floor(Math.random() * 2 ** 31);
  return { seed, ...Object.fromEntries(given.map((name) => [name, Number($(name).value)])) };
}

function offerComparison(answer, body) {
  const button = element("button", "compare", "Run without speculation");
  answer.footer.append(button);
  button.addEventListener("click", async () => {
    const plain = new Answer("without speculation");
    answer.view.after(plain.view);
    if (!(await stream(plain, { ...body, speculate: false }))) return plain.view.remove();
    const text = plain.text === answer.text ? "the same text" : "a different text";
    plain.footer.append(` · ${text} · speculation ran at ${(answer.speed / plain.speed).toFixed(2)}x`);
    button.remove();
    plain.tokensView.focus();
  });
}

async function ask(event) {
  event.preventDefault();
  const content = $("prompt").value;
  if (running || !content.trim()) return;
  const body = { ...settings(), messages: [...messages, { role: "user", content }] };
  const question = element("p", "question", content);
  const answer = new Answer();
  emptyNote.remove();
  conversation.append(question, answer.view);
  $("prompt").value = "";
  $("prompt").focus();
  const hasEnded = await stream(answer, body);
  if (answer.tokens) {
    messages = [...body.messages, { role: "assistant", content: answer.text }];
    if (hasEnded && model.tree) offerComparison(answer, body);
  } else { // Nothing was answered, so the message goes back to be sent again.
    question.remove();
    answer.view.remove();
    $("prompt").value ||= content;
  }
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
  messages = [];
  conversation.replaceChildren(emptyNote);
  $("round-summary").textContent = roundHint;
  $("round-tree").replaceChildren();
  showError(null);
  $("prompt").focus();
});
$("key").addEventListener("change", () => connect().then(() => showError(null), showError));
connect().catch(showError);
