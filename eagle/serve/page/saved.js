// Saves the conversation and the settings over a reload. They stay in this tab, and end with it.

const STORAGE_KEY = "eagle-tree";

// Returns the saved state, or an empty object if there is none.
export function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    return {}; // A browser may forbid storage.
  }
}

// Saves the state. If a long conversation does not fit, it is saved without its rounds' trees.
export function save(state) {
  if (tryToStore(JSON.stringify(state))) return;
  if (tryToStore(JSON.stringify(state, (key, value) => (key === "tree" ? "" : value)))) return;
  // Photographs may not fit at all. A conversation without them would be another conversation.
  tryToStore(JSON.stringify({ ...state, turns: [] }));
}

// Returns false if the storage is full, or if the browser forbids it.
function tryToStore(text) {
  try {
    sessionStorage.setItem(STORAGE_KEY, text);
    return true;
  } catch {
    return false;
  }
}
