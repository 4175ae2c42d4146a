// The sampling settings. A field follows the server's default until the user gives it another value.

import { byId } from "./dom.js";

const NAMES = ["temperature", "top_p", "max_tokens", "seed"];
let defaults = {}; // These are the server's defaults, as it last reported them.

// Puts the server's new defaults into the fields that the user has not changed.
export function followDefaults(newDefaults) {
  for (const [name, value] of Object.entries(newDefaults)) {
    const field = byId(name);
    const isUntouched = field.value === String(defaults[name] ?? "") && field.validity.valid;
    if (isUntouched && value !== defaults[name]) field.value = value;
  }
  defaults = newDefaults;
}

// Shows the first invalid field and returns a sentence about it. Returns null if all are valid.
export function revealInvalidSetting() {
  const field = NAMES.map(byId).find((candidate) => !candidate.validity.valid);
  if (!field) return null;
  byId("settings").open = true;
  field.focus();
  return `${field.labels[0].textContent.trim()} is not valid. ${field.validationMessage}`;
}

// Returns a value for every setting, with a random seed if none is given. An answer can then show
// its settings, and a comparison can repeat them.
export function chosenSettings() {
  const settings = { ...defaults, seed: Math.floor(Math.random() * 2 ** 31) };
  for (const name of NAMES) {
    if (byId(name).value !== "") settings[name] = Number(byId(name).value);
  }
  return settings;
}

export function describeSampling({ temperature, top_p: topP, seed }) {
  if (temperature === 0) return "temperature 0 (greedy)";
  return `temperature ${temperature}, top-p ${topP}, seed ${seed}`;
}

export function settingsToSave() {
  const values = Object.fromEntries(NAMES.map((name) => [name, byId(name).value]));
  return { values, defaults };
}

export function restoreSettings(saved) {
  defaults = saved.defaults;
  for (const name of NAMES) byId(name).value = saved.values[name];
}
