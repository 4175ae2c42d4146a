// The pane that shows the tree of the selected round. It shares its room with the plot of tau, and a
// small screen shows only one of the two at a time.

import { byId, isSmallScreen } from "./dom.js";

const SMALLEST_ZOOM = 0.5;
const FITTING_SHARE = 0.97; // A path that is shrunk to fit takes this share of the pane.
const pane = byId("round-tree");
const summary = byId("round-summary");
const hint = summary.textContent;

// Selects a round and shows its tree. `view` is the element that holds the round's tokens in its answer.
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

// Lays the tree out so that its accepted path is all in view.
//
// That path is normally the tree's top line. If the line is too wide, the tree becomes an outline in
// which the path runs downwards, provided that this fits better. A path that still does not fit shrinks.
function fitAcceptedPath() {
  const root = pane.firstElementChild;
  if (!root) return;
  pane.classList.remove("outline");
  root.style.zoom = 1;
  pane.scrollTo(0, 0);

  const ratioAsLine = pathToPaneRatio();
  if (ratioAsLine <= 1) return;
  pane.classList.add("outline");
  const ratioAsOutline = pathToPaneRatio();
  if (ratioAsOutline >= ratioAsLine) pane.classList.remove("outline");

  const ratio = pathToPaneRatio();
  if (ratio > 1) root.style.zoom = Math.max(SMALLEST_ZOOM, FITTING_SHARE / ratio);
}

// Returns the accepted path's size divided by the pane's, in width or in height, whichever is larger.
// The path fits if the ratio is at most 1.
function pathToPaneRatio() {
  const frame = pane.getBoundingClientRect();
  const pathNodes = [...pane.querySelectorAll(".taken > .node, .own")];
  const boxes = pathNodes.map((node) => node.getBoundingClientRect());
  const width = Math.max(...boxes.map((box) => box.right - frame.left));
  const height = Math.max(...boxes.map((box) => box.bottom - frame.top));
  return Math.max(width / pane.clientWidth, height / pane.clientHeight);
}

byId("close-tree").addEventListener("click", () => {
  // The button is about to vanish, so the focus goes back to the answer.
  selectedView()?.closest(".text").focus({ preventScroll: true });
  closeTree();
});
window.addEventListener("resize", fitAcceptedPath);
byId("learning").addEventListener("toggle", () => {
  if (byId("learning").open && isSmallScreen()) closeTree();
  fitAcceptedPath();
});
