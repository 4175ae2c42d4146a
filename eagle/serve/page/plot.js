// The plot of tau over time, for a server whose drafter learns. It is drawn in pixels at the width
// that it has, so that its text keeps its size on a phone.

import { byId } from "./dom.js";

const HEIGHT = 150;
const MARGIN = { top: 18, right: 16, bottom: 34, left: 44 };
const VERSION_LABEL_WIDTH = 28;
const plot = byId("tau-plot");
let points = []; // Each pools the same number of `answers`, and has their `tau`.

// `history` is null if the drafter does not learn.
export function showHistory(history) {
  byId("learning").hidden = !history;
  points = history ?? [];
  byId("tau-caption").textContent = caption();
  draw();
}

function caption() {
  if (!points.length) return "The first point is drawn after four answers.";
  const last = points.at(-1);
  const meaning = `Each point is the tau of ${last.answers} answers, to all clients, so it also varies with the questions.`;
  if (last.version === null) return meaning; // Only a head has versions.
  if (!points.some((point) => point.head_changed)) return `${meaning} The head has not changed yet.`;
  return `${meaning} A band marks the answers during which the head changed, and names its new version.`;
}

function draw() {
  plot.replaceChildren();
  plot.toggleAttribute("hidden", !points.length);
  const width = plot.clientWidth;
  if (!width) return; // The plot is empty, or folded away.
  plot.setAttribute("height", HEIGHT);

  const answersPerPoint = points[0].answers;
  const answerCount = answersPerPoint * points.length;
  // The scale starts at plain decoding's tau, so that a small change also looks small.
  const highestTau = Math.max(2, ...points.map((point) => point.tau));
  const tauStep = roundStep((highestTau - 1) / 4);
  const topTau = 1 + tauStep * Math.ceil((highestTau - 1) / tauStep);
  const right = width - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const xOf = (answers) => MARGIN.left + ((right - MARGIN.left) * answers) / answerCount;
  const yOf = (tau) => bottom - ((bottom - MARGIN.top) * (tau - 1)) / (topTau - 1);

  drawHeadChanges(xOf, bottom);
  for (let tau = 1; tau <= topTau; tau += tauStep) {
    add("line", { class: "grid", x1: MARGIN.left, x2: right, y1: yOf(tau), y2: yOf(tau) });
    add("text", { class: "tau-tick", x: MARGIN.left - 6, y: yOf(tau) + 4 }, tau);
  }
  for (let answers = 0; answers <= answerCount; answers += roundStep(answerCount / 5)) {
    add("text", { class: "answer-tick", x: xOf(answers), y: bottom + 14 }, answers);
  }
  add("text", { x: xOf(answerCount / 2), y: HEIGHT - 4 }, "answers since the server started");
  add("text", { transform: `translate(12 ${(MARGIN.top + bottom) / 2}) rotate(-90)` }, "tau");

  const centres = points.map((point, index) => [xOf((index + 0.5) * answersPerPoint), yOf(point.tau)]);
  add("polyline", { id: "tau-line", points: centres.join(" ") });
  for (const [index, [x, y]] of centres.entries()) {
    const answers = `${index * answersPerPoint + 1} to ${(index + 1) * answersPerPoint}`;
    const dot = add("circle", { cx: x, cy: y, r: 2.5 });
    add("title", {}, `Answers ${answers}: tau ${points[index].tau.toFixed(2)}`, dot);
  }
}

// The latest change is labelled first, and a label that would touch a later one is left out.
function drawHeadChanges(xOf, bottom) {
  let labelledFrom = Infinity;
  for (const [index, point] of [...points.entries()].reverse()) {
    if (!point.head_changed) continue;
    const start = xOf(index * point.answers);
    const end = xOf((index + 1) * point.answers);
    add("rect", { class: "head-change", x: start, y: MARGIN.top, width: end - start, height: bottom - MARGIN.top });
    const middle = (start + end) / 2;
    if (middle + VERSION_LABEL_WIDTH <= labelledFrom) {
      add("text", { class: "version", x: middle, y: MARGIN.top - 5 }, `v${point.version}`);
      labelledFrom = middle;
    }
  }
}

// Returns the smallest of 0.5, 1, 2, 5, 10, 20 and so on that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

function add(tag, attributes, text = "", parent = plot) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

window.addEventListener("resize", draw);
byId("learning").addEventListener("toggle", draw);
