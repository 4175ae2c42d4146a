// The conversation and the settings outlive a reload. They stay in this tab, and end with it.

const NAME = "eagle-tree";

export function load() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {}; // A browser may forbid storage.
  }
}

export function save(state) {
  const withoutTrees = (key, value) => (key === "tree" ? "" : value);
  for (const replacer of [null, withoutTrees]) {
    try {
      return sessionStorage.setItem(NAME, JSON.stringify(state, replacer));
    } catch {
      // The trees of a long conversation may not fit. Its texts and colours do.
    }
  }
}
