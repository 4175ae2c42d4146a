// Helpers that the page's scripts share. Text is always set as text, and never as HTML.

export function byId(id) {
  return document.getElementById(id);
}

// Returns a new element with a class and a text.
export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function isSmallScreen() {
  return matchMedia("(max-width: 46rem), (max-height: 30rem)").matches;
}
