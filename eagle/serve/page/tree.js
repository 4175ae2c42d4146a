// The pane that shows the tree of the selected round. It shares its room with the plot of tau, and a
// small screen shows only one of the two at a time.

import { byId, isSmallScreen } from "./dom.js";

const SMALLEST_ZOOM = 0.5;
const pane = byId("round-tree");
const summary = byId("round-summary");
const hint = summary.textContent;

// `view` is the element that holds the round's tokens in its answer.
export function showRound(round, view) {
  selectedView()?.classList.remove("selected");
  view.classList.add("selected");
  summary.textContent = round.summary;
  // The server draws the tree with the report's template, which escapes every token.
  pane.innerHTML = round.tree || "This tree was not kept over the reload.";
  if (isSmallScreen()) byId("learning").open = false;
  setOpen(true);
  fitAcceptedPath();
  view.scrollIntoView({ block: "nearest" });
}

export function closeTree() {
  selectedView()?.classList.remove("selected");
  summary.textContent = hint;
  pane.replaceChildren();
  setOpen(false);
}

function selectedView() {
  return document.querySelector(".round.selected");
}

function setOpen(isOpen) {
  pane.hidden = !isOpen;
  byId("close-tree").hidden = !isOpen;
}

// The accepted path is the tree's top line. If that is too wide, it runs down instead, and shrinks to fit.
function fitAcceptedPath() {
  const root = pane.firstElementChild;
  if (!root) return;
  pane.classList.remove("outline");
  root.style.zoom = 1;
  pane.scrollTo(0, 0);
  const asLine = pathOverPane();
  if (asLine <= 1) return;
  pane.classList.add("outline");
  pane.classList.toggle("outline", pathOverPane() < asLine);
  if (pathOverPane() > 1) root.style.zoom = Math.max(SMALLEST_ZOOM, 0.97 / pathOverPane());
}

// Returns the accepted path's size over the pane's, in the direction in which that ratio is larger.
function pathOverPane() {
  const frame = pane.getBoundingClientRect();
  const boxes = [...pane.querySelectorAll(".taken > .node, .own")].map((node) => node.getBoundingClientRect());
  const width = Math.max(...boxes.map((box) => box.right - frame.left));
  const height = Math.max(...boxes.map((box) => box.bottom - frame.top));
  return Math.max(width / pane.clientWidth, height / pane.clientHeight);
}

byId("close-tree").addEventListener("click", () => {
  selectedView()?.closest(".text").focus({ preventScroll: true }); // The button is about to vanish.
  closeTree();
});
window.addEventListener("resize", fitAcceptedPath);
byId("learning").addEventListener("toggle", () => {
  if (byId("learning").open && isSmallScreen()) closeTree();
  fitAcceptedPath();
});
