// The plot of tau over time, for a server whose drafter learns. It is drawn in pixels at the width
// that it has, so that its text keeps its size on a phone.

import { byId } from "./dom.js";

const HEIGHT = 150;
const MARGIN = { top: 18, right: 16, bottom: 34, left: 44 };
const VERSION_LABEL_WIDTH = 28;
const TAU_TICKS = 4; // Each axis is divided into about this many steps.
const ANSWER_TICKS = 5;
const plot = byId("tau-plot");
let points = []; // Every point pools the same number of `answers`, and has their `tau`.

// Plots the server's points. `history` is null if the drafter does not learn, which hides the plot.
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

  const scale = makeScale(width);
  drawHeadChanges(scale);
  drawAxes(scale);
  drawCurve(scale);
}

// Returns the ranges of the two axes, and the functions `xOf` and `yOf` that turn values into pixels.
function makeScale(width) {
  const answerCount = points[0].answers * points.length;
  const highestTau = Math.max(2, ...points.map((point) => point.tau));
  // The axis starts at 1, which is plain decoding's tau, so that a small change also looks small.
  const tauStep = roundStep((highestTau - 1) / TAU_TICKS);
  const topTau = 1 + tauStep * Math.ceil((highestTau - 1) / tauStep);

  const right = width - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const xOf = (answers) => MARGIN.left + ((right - MARGIN.left) * answers) / answerCount;
  const yOf = (tau) => bottom - ((bottom - MARGIN.top) * (tau - 1)) / (topTau - 1);
  return { answerCount, tauStep, topTau, right, bottom, xOf, yOf };
}

function drawAxes({ answerCount, tauStep, topTau, right, bottom, xOf, yOf }) {
  for (let tau = 1; tau <= topTau; tau += tauStep) {
    addShape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: yOf(tau), y2: yOf(tau) });
    addShape("text", { class: "tau-tick", x: MARGIN.left - 6, y: yOf(tau) + 4 }, tau);
  }
  const answerStep = roundStep(answerCount / ANSWER_TICKS);
  for (let answers = 0; answers <= answerCount; answers += answerStep) {
    addShape("text", { class: "answer-tick", x: xOf(answers), y: bottom + 14 }, answers);
  }
  addShape("text", { x: xOf(answerCount / 2), y: HEIGHT - 4 }, "answers since the server started");
  addShape("text", { transform: `translate(12 ${(MARGIN.top + bottom) / 2}) rotate(-90)` }, "tau");
}

// Draws the line of tau, with a dot and a tooltip in the middle of each point's answers.
function drawCurve({ xOf, yOf }) {
  const centres = points.map((point, index) => [xOf((index + 0.5) * point.answers), yOf(point.tau)]);
  addShape("polyline", { id: "tau-line", points: centres.join(" ") });
  for (const [index, point] of points.entries()) {
    const [x, y] = centres[index];
    const dot = addShape("circle", { cx: x, cy: y, r: 2.5 });
    const answerRange = `${index * point.answers + 1} to ${(index + 1) * point.answers}`;
    addShape("title", {}, `Answers ${answerRange}: tau ${point.tau.toFixed(2)}`, dot);
  }
}

// Draws a band behind each point during which the head changed, and labels it with the new version.
// The bands are drawn from right to left, and a label that would touch a later one is left out.
function drawHeadChanges({ xOf, bottom }) {
  let leftmostLabel = Infinity;
  for (let index = points.length - 1; index >= 0; index -= 1) {
    const point = points[index];
    if (!point.head_changed) continue;
    const start = xOf(index * point.answers);
    const end = xOf((index + 1) * point.answers);
    addShape("rect", { class: "head-change", x: start, y: MARGIN.top, width: end - start, height: bottom - MARGIN.top });

    const middle = (start + end) / 2;
    if (middle + VERSION_LABEL_WIDTH <= leftmostLabel) {
      addShape("text", { class: "version", x: middle, y: MARGIN.top - 5 }, `v${point.version}`);
      leftmostLabel = middle;
    }
  }
}

// Returns the smallest round number, such as 0.5, 1, 2, 5, 10 or 20, that is at least `minimum`.
function roundStep(minimum) {
  const powerOfTen = 10 ** Math.floor(Math.log10(minimum));
  const candidates = [1, 2, 5, 10].map((factor) => factor * powerOfTen);
  return candidates.find((step) => step >= minimum);
}

// Adds an SVG element to the plot, or to `parent`, and returns it.
function addShape(tag, attributes, text = "", parent = plot) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return parent.appendChild(shape);
}

window.addEventListener("resize", draw);
byId("learning").addEventListener("toggle", draw);
