// One answer on the page: its coloured tokens, its figures, and the choice of a round.
//
// All that is shown follows from the answer's `record`, which is plain JSON. A reload saves that
// record, and makes the same answer from it again.

import { element } from "./dom.js";
import { describeSampling } from "./settings.js";
import { showRound } from "./tree.js";

const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

export class Answer {
  record = {
    settings: null, // The sampling that the answer was asked with.
    colours: {}, // It maps each drafter to the class that colours its tokens.
    choices: [], // All that the server has sent.
    usage: null,
    reason: null, // The server's finish reason, once the answer has ended.
    serverStartedAt: null,
    ranAlone: true, // The server had no other request while it decoded this one.
  };
  text = "";
  tokens = 0;
  #rounds = [];
  #roundSeconds = 0;
  #selected = -1;
  #label;

  constructor(label = "") {
    this.#label = label;
    this.tokensView = element("div", "text");
    this.tokensView.tabIndex = 0;
    this.tokensView.setAttribute("role", "group");
    this.tokensView.setAttribute("aria-label", "An answer. The arrow keys select its rounds.");
    this.tokensView.addEventListener("keydown", (event) => this.#move(event));
    this.figures = element("p", "");
    this.request = element("p", "request");
    this.footer = element("div", "figures");
    this.footer.append(this.figures, this.request);
    this.view = element("article", "answer");
    this.view.append(this.tokensView, this.footer);
  }

  static fromRecord({ choices, ...fields }, label) {
    const answer = new Answer(label);
    answer.update(fields);
    for (const choice of choices) answer.add(choice);
    return answer;
  }

  // The tokens per second of the rounds alone. The first token comes from reading the prompt, whose
  // cost depends on what the server had cached, so that token and its time are both left out.
  get decodingSpeed() {
    return this.#roundSeconds > 0 ? (this.tokens - 1) / this.#roundSeconds : null;
  }

  update(fields) {
    Object.assign(this.record, fields);
    this.#showFigures();
  }

  add(choice) {
    this.record.choices.push(choice);
    for (const round of choice.rounds ?? []) {
      const view = element("span", "");
      for (const [text, source] of round.pieces) {
        view.append(element("span", this.record.colours[source] ?? "head", text));
      }
      if (round.summary) this.#makeSelectable(round, view);
      this.tokensView.append(view);
      this.tokens += round.tokens;
      this.#roundSeconds += round.seconds ?? 0;
    }
    this.text += choice.delta.content ?? "";
    if (choice.finish_reason) this.#showUncolouredEnd();
    this.#showFigures();
  }

  // An answer that is stopped may release text that belongs to no round. Until the end, the content
  // may lag behind the rounds, because the server holds back the whitespace around it.
  #showUncolouredEnd() {
    const shownLength = this.tokensView.textContent.trimStart().length;
    this.tokensView.append(this.text.trimStart().slice(shownLength));
  }

  #showFigures() {
    const { settings, usage } = this.record;
    const roundCount = this.#rounds.length;
    this.figures.textContent = joined([
      this.#label,
      this.tokens === 1 ? "1 token" : `${this.tokens} tokens`,
      roundCount && `tau ${((this.tokens - 1) / roundCount).toFixed(2)}`,
      this.#describeSpeed(),
      this.#describeEnding(),
    ]);
    this.request.textContent = joined([settings && describeSampling(settings), usage && describePrompt(usage)]);
  }

  // The rows of a batch share a round's time, so an answer in company would seem faster than it was.
  #describeSpeed() {
    if (!this.decodingSpeed) return "";
    return this.record.ranAlone ? `${this.decodingSpeed.toFixed(1)} tokens/s` : "not timed, as the server had other requests";
  }

  // OpenAI's API has one finish reason for both limits, so the count of tokens tells them apart.
  #describeEnding() {
    const { reason, settings } = this.record;
    if (reason === "abort") return "stopped";
    if (reason !== "length") return "";
    if (this.tokens >= settings.max_tokens) return `reached its limit of ${settings.max_tokens} tokens`;
    return "cut off, because the model's context is full";
  }

  #makeSelectable(round, view) {
    const index = this.#rounds.length;
    this.#rounds.push({ round, view });
    view.className = round.blank ? "round blank" : "round";
    view.addEventListener("click", () => this.#select(index));
  }

  #move(event) {
    if (!(event.key in MOVES) || !this.#rounds.length) return;
    event.preventDefault();
    const wanted = this.#selected + MOVES[event.key];
    this.#select(Math.min(Math.max(wanted, 0), this.#rounds.length - 1));
  }

  #select(index) {
    this.#selected = index;
    const { round, view } = this.#rounds[index];
    showRound(round, view);
  }
}

// Returns what a run without speculation shows about the speculative answer that it repeats.
export function describeComparison(speculative, plain) {
  const text = plain.text === speculative.text ? "It is the same text." : "It is a different text.";
  const obstacle = obstacleToComparing(speculative, plain);
  if (obstacle) return `${text} The speeds are not compared, because ${obstacle}.`;
  const speedup = speculative.decodingSpeed / plain.decodingSpeed;
  return `${text} Speculation decoded at ${speedup.toFixed(2)}x this speed, in one run each. Reading the prompt is left out of both.`;
}

function obstacleToComparing(speculative, plain) {
  if (!speculative.decodingSpeed || !plain.decodingSpeed) return "an answer has no timed round";
  if (speculative.record.serverStartedAt !== plain.record.serverStartedAt) return "the server has restarted between the two runs";
  if (!speculative.record.ranAlone || !plain.record.ranAlone) return "the server had other requests during one of the runs";
  return null;
}

function describePrompt(usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  return `a prompt of ${usage.prompt_tokens} tokens${cached ? `, ${cached} of them cached` : ""}`;
}

function joined(parts) {
  return parts.filter(Boolean).join(" · ");
}
