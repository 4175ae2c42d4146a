// The header names the server's model and method. The guide explains each name that the legend shows.

import { byId, element } from "./dom.js";

const EXPLANATIONS = {
  eagle: "An EAGLE head is a small network that guesses from the target's hidden states.",
  medusa: "A Medusa head guesses several positions at once, from the target's last hidden state.",
  mlp: "An MLP speculator guesses from the target's last hidden state and its own earlier guesses.",
  dflash: "A DFlash head guesses a whole block of tokens at once, from the target's hidden states.",
  dspark: "A DSpark head guesses a whole block of tokens at once, and adjusts each by the one before it.",
  domino: "A Domino head guesses a whole block of tokens at once, and corrects each by all those before it.",
  peagle: "A P-EAGLE head guesses several tokens side by side, from the target's hidden states.",
  self: "The target guesses for itself, with some of its layers left out.",
  mtp: "This multi-token prediction head is a layer that guesses from the target's hidden states.",
  assistant: "This is a small assistant model, which guesses from the target's own cache.",
  model: "This is a smaller language model, which guesses by writing ahead.",
  lookup: "Lookup copies what followed the same words earlier in the conversation. It needs no model.",
  memory: "The memory copies what followed the same words in the server's earlier answers.",
  target: "This is the model that answers. After the accepted guesses, it adds one token of its own.",
};
const PLUG_IN = "This drafter is a plug-in.";

// Fills the header and the guide from the server's entry in /v1/models.
export function showMethod(model) {
  const method = model.tree ? `${model.drafter}, ${model.tree}` : "plain decoding";
  const warning = model.lossy ? " · lossy when sampling" : "";
  byId("method").textContent = `${model.id} · ${method}${warning}`;
  showSources(model);
}

// Shows the colour of each source of tokens in the legend, and explains the source in the guide.
function showSources(model) {
  const legend = [];
  const guide = [];
  for (const [source, colour] of Object.entries(model.colours)) {
    if (!model.tree && source !== "target") continue; // In plain decoding, nothing drafts.
    const name = source === "target" ? "the target" : source;
    const explanation = EXPLANATIONS[source] ?? PLUG_IN;

    const legendEntry = element("span", colour, name);
    legendEntry.title = explanation;
    legend.push(legendEntry);

    const term = element("dt", "");
    term.append(element("span", `swatch ${colour}`, name));
    guide.push(term, element("dd", "", explanation));
  }
  byId("legend").replaceChildren(...legend);
  byId("sources").replaceChildren(...guide);
}

byId("explain").addEventListener("click", () => {
  const guide = byId("intro");
  guide.open = true;
  guide.scrollIntoView();
  guide.querySelector("summary").focus();
});
