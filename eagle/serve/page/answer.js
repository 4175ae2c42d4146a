// One answer on the page: its coloured tokens, its figures, and the choice of a round.

const ENDS = { length: "reached its limit", abort: "stopped" };
const SMALLEST_ZOOM = 0.5;
const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Answer {
  text = "";
  tokens = 0;
  seconds = 0;
  choices = []; // All that the server has sent, from which a reload draws the answer again.
  #rounds = [];
  #selected = -1;
  #started = performance.now();

  // `colours` maps each drafter to the class that colours its tokens.
  constructor(colours, label) {
    this.colours = colours;
    this.label = label;
    this.tokensView = element("div", "text");
    this.tokensView.tabIndex = 0;
    this.tokensView.setAttribute("role", "group");
    this.tokensView.setAttribute("aria-label", "An answer. The arrow keys select its rounds.");
    this.tokensView.addEventListener("keydown", (event) => this.#move(event));
    this.figures = element("span", "");
    this.footer = element("p", "figures");
    this.footer.append(this.figures);
    this.view = element("article", "answer");
    this.view.append(this.tokensView, this.footer);
  }

  get speed() {
    return this.tokens / this.seconds;
  }

  // The answer's time counts from here.
  begin(colours) {
    this.colours = colours;
    this.#started = performance.now();
  }

  add(choice) {
    this.choices.push(choice);
    let coloured = 0;
    for (const round of choice.rounds ?? []) {
      const view = element("span", round.summary ? `round${round.blank ? " blank" : ""}` : "");
      for (const [text, source] of round.pieces) {
        view.append(element("span", this.colours[source] ?? "head", text));
        coloured += text.length;
      }
      if (round.summary) {
        const number = this.#rounds.push({ ...round, view }) - 1;
        view.addEventListener("click", () => this.#select(number));
      }
      this.tokensView.append(view);
      this.tokens += round.tokens;
    }
    // An answer that is stopped may release text that was held back.
    this.tokensView.append(choice.delta.content.slice(coloured));
    this.text += choice.delta.content;
    this.seconds = (performance.now() - this.#started) / 1000;
    this.showFigures(choice.finish_reason);
  }

  showFigures(finishReason) {
    const rounds = this.#rounds.length;
    this.figures.textContent = [
      this.label,
      `${this.tokens} tokens`,
      rounds && `tau ${((this.tokens - 1) / rounds).toFixed(2)}`,
      this.tokens && `${this.speed.toFixed(1)} tokens/s`,
      ENDS[finishReason],
    ].filter(Boolean).join(" · ");
  }

  #move(event) {
    if (!(event.key in MOVES) || !this.#rounds.length) return;
    event.preventDefault();
    this.#select(Math.min(Math.max(this.#selected + MOVES[event.key], 0), this.#rounds.length - 1));
  }

  #select(number) {
    const round = this.#rounds[(this.#selected = number)];
    document.querySelector(".round.selected")?.classList.remove("selected");
    round.view.classList.add("selected");
    document.getElementById("round-summary").textContent = round.summary;
    // The server draws the tree with the report's template, which escapes every token.
    document.getElementById("round-tree").innerHTML = round.tree || "This tree was not kept over the reload.";
    fitPath();
    round.view.scrollIntoView({ block: "nearest" });
  }
}

// The accepted path is the tree's top line. If that is too wide, it runs down instead, and shrinks to fit.
export function fitPath() {
  const pane = document.getElementById("round-tree");
  const root = pane.firstElementChild;
  if (!root) return;
  pane.classList.remove("outline");
  root.style.zoom = 1;
  pane.scrollTo(0, 0);
  const overflow = () => {
    const frame = pane.getBoundingClientRect();
    const boxes = [...pane.querySelectorAll(".taken > .node, .own")].map((node) => node.getBoundingClientRect());
    const across = Math.max(...boxes.map((box) => box.right - frame.left)) / pane.clientWidth;
    return Math.max(across, ...boxes.map((box) => (box.bottom - frame.top) / pane.clientHeight));
  };
  const asLine = overflow();
  if (asLine <= 1) return;
  pane.classList.add("outline");
  pane.classList.toggle("outline", overflow() < asLine);
  if (overflow() > 1) root.style.zoom = Math.max(SMALLEST_ZOOM, 0.97 / overflow());
}
