// One answer on the page: its coloured tokens, its figures, and the choice of a round.
//
// All that is shown follows from the answer's `record`, which is plain JSON. A reload saves that
// record, and makes the same answer from it again.

import { element } from "./dom.js";
import { describeSampling } from "./settings.js";
import { showRound } from "./tree.js";

// Each of these keys moves the selection by this many rounds.
const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

export class Answer {
  record = {
    settings: null, // These are the sampling settings that the answer was asked with.
    colours: {}, // This maps each drafter to the CSS class that colours its tokens.
    choices: [], // This holds the `choice` of every event that the server has sent.
    usage: null,
    reason: null, // This becomes the server's finish reason once the answer has ended.
    serverStartedAt: null,
    ranAlone: true, // This is false if the server had another request while it decoded this one.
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
    this.tokensView.addEventListener("keydown", (event) => this.#moveSelection(event));
    this.figures = element("p", "");
    this.request = element("p", "request");
    this.footer = element("div", "figures");
    this.footer.append(this.figures, this.request);
    this.view = element("article", "answer");
    this.view.append(this.tokensView, this.footer);
  }

  // Rebuilds an answer from its saved `record`.
  static fromRecord({ choices, ...fields }, label) {
    const answer = new Answer(label);
    answer.update(fields);
    for (const choice of choices) answer.add(choice);
    return answer;
  }

  // Returns the tokens per second of the rounds alone. The first token comes from the prefill, whose
  // cost depends on what the server had cached, so that token and its time are both left out.
  get decodingSpeed() {
    return this.#roundSeconds > 0 ? (this.tokens - 1) / this.#roundSeconds : null;
  }

  // Changes some fields of the record, and shows the figures again.
  update(fields) {
    Object.assign(this.record, fields);
    this.#showFigures();
  }

  // Shows the new rounds in one streamed event's `choice`.
  add(choice) {
    this.record.choices.push(choice);
    for (const round of choice.rounds ?? []) this.#addRound(round);
    this.text += choice.delta.content ?? "";
    if (choice.finish_reason) this.#showUncolouredEnd();
    this.#showFigures();
  }

  #addRound(round) {
    const view = element("span", "");
    for (const [text, source] of round.pieces) {
      view.append(element("span", this.record.colours[source] ?? "head", text));
    }
    if (round.summary) this.#makeSelectable(round, view); // The prefill's token has no summary.
    this.tokensView.append(view);
    this.tokens += round.tokens;
    this.#roundSeconds += round.seconds ?? 0;
  }

  // Shows any text at the answer's end that belongs to no round, which a stopped answer may have.
  // This waits for the end because, until then, the server holds back the whitespace around the
  // content, so `text` may lag behind the rounds.
  #showUncolouredEnd() {
    const shownLength = this.tokensView.textContent.trimStart().length;
    this.tokensView.append(this.text.trimStart().slice(shownLength));
  }

  #showFigures() {
    const { settings, usage } = this.record;
    this.figures.textContent = joinNonEmpty([
      this.#label,
      this.tokens === 1 ? "1 token" : `${this.tokens} tokens`,
      this.#describeTau(),
      this.#describeSpeed(),
      this.#describeEnding(),
    ]);
    this.request.textContent = joinNonEmpty([
      settings ? describeSampling(settings) : "",
      usage ? describePrompt(usage) : "",
    ]);
  }

  // The first token comes from the prefill, so it does not count towards tau.
  #describeTau() {
    if (this.#rounds.length === 0) return "";
    const tau = (this.tokens - 1) / this.#rounds.length;
    return `tau ${tau.toFixed(2)}`;
  }

  // A round's time is divided among the rows of its batch, so an answer that ran beside others would
  // seem faster than it was. Such an answer shows no speed.
  #describeSpeed() {
    if (!this.decodingSpeed) return "";
    if (!this.record.ranAlone) return "not timed, as the server had other requests";
    return `${this.decodingSpeed.toFixed(1)} tokens/s`;
  }

  // OpenAI's API has the one finish reason "length" for both the token limit and a full context, so the
  // count of tokens tells them apart.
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

  #moveSelection(event) {
    if (!(event.key in MOVES) || !this.#rounds.length) return;
    event.preventDefault();
    const movedIndex = this.#selected + MOVES[event.key];
    const lastIndex = this.#rounds.length - 1;
    this.#select(Math.min(Math.max(movedIndex, 0), lastIndex));
  }

  #select(index) {
    this.#selected = index;
    const { round, view } = this.#rounds[index];
    showRound(round, view);
  }
}

// Returns a few sentences that compare a speculative answer with its repetition by plain decoding.
export function describeComparison(speculative, plain) {
  const text = plain.text === speculative.text ? "It is the same text." : "It is a different text.";
  const obstacle = obstacleToComparing(speculative, plain);
  if (obstacle) return `${text} The speeds are not compared, because ${obstacle}.`;
  const speedup = speculative.decodingSpeed / plain.decodingSpeed;
  return `${text} Speculation decoded at ${speedup.toFixed(2)}x this speed, in one run each. Reading the prompt is left out of both.`;
}

// Returns the reason why the speeds of two answers cannot be compared, or null if they can be.
function obstacleToComparing(speculative, plain) {
  if (!speculative.decodingSpeed || !plain.decodingSpeed) return "an answer has no timed round";
  if (speculative.record.serverStartedAt !== plain.record.serverStartedAt) return "the server has restarted between the two runs";
  if (!speculative.record.ranAlone || !plain.record.ranAlone) return "the server had other requests during one of the runs";
  return null;
}

function describePrompt(usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const description = `a prompt of ${usage.prompt_tokens} tokens`;
  return cached ? `${description}, ${cached} of them cached` : description;
}

function joinNonEmpty(parts) {
  return parts.filter(Boolean).join(" · ");
}
