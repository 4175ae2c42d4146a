"""The libraries' own Python runs this. For each head, it saves each level's probabilities."""

import json
from pathlib import Path

import torch
from save_heads import domino_chances, peagle_chances
from transformers import AutoModelForCausalLM


def among_candidates(selector_scores, candidates, vocab):
    return torch.zeros(len(candidates), vocab).scatter(1, candidates, selector_scores.softmax(-1))


def z_lab(folder, config, target, states, text, previous):
    from dflash import model as library

    head = getattr(library, config["architectures"][0]).from_pretrained(folder).eval()
    block = torch.tensor([[text[-1]] + [head.mask_token_id] * (head.block_size - 1)])
    scale = config["dflash_config"].get("input_embedding_scale", 1)
    hidden = head(
        target_hidden=library.extract_context_feature(states, head.target_layer_ids)[
            :, : len(text) - 1
        ],
        noise_embedding=library._raw_input_embeddings(target, block, scale),
        position_ids=torch.arange(len(text) - 1 + head.block_size)[None],
    )[0, 1:]
    logits = head.compute_logits(hidden, target.lm_head)
    if not hasattr(head, "candidate_selector"):
        return logits.softmax(-1)
    roots = previous[: len(hidden)]  # Each slot is a row of its own, after its given token.
    _, candidates, chances = head.candidate_selector.select(
        hidden[:, None], logits[:, None], roots, 1.0
    )
    return torch.zeros_like(logits).scatter(1, candidates[:, 0], chances[:, 0])


def specforge(folder, config, target, states, text, previous):
    from specforge.modeling.draft.domino import DominoDraftModel

    head = DominoDraftModel.from_pretrained(folder, attn_implementation="eager").eval()
    return domino_chances(head, target, states, text, previous)


def speculators(folder, config, target, states, text, previous):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    parsed = SpeculatorModelConfig.from_pretrained(folder)
    parsed.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=parsed).float().eval()
    if config["speculators_model_type"] == "peagle":
        return peagle_chances(head, target, states, text)
    ids = torch.tensor([text + [0] * 8])
    anchors = (torch.arange(ids.shape[1]) == len(text) - 1)[None]
    taps = torch.cat([states[layer] for layer in config["aux_hidden_state_layer_ids"]], -1)
    inputs = taps, ids, anchors.float(), states[-1], torch.zeros_like(ids)
    hidden, logits, *_ = head._backbone_forward(*inputs, max_anchors=1)
    skipped = 0 if config["sample_from_anchor"] else 1
    previous = torch.cat([previous[:skipped], previous])[None, : config["block_size"]]
    if getattr(head, "markov_head", None):
        logits = logits + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    chances = logits.softmax(-1)[0]
    if getattr(head, "confidence_head", None):
        joined = torch.cat([hidden, head.markov_head.prev_embeddings(previous)], -1)
        confidence = head.confidence_head(joined).sigmoid()[0, :, None]
        chances = chances * (confidence / chances.amax(-1, keepdim=True)).clamp(max=1)
    if hasattr(head, "candidate_selector"):
        candidates, scores = head.candidate_selector.select(logits[0], hidden[0], previous[0])
        chances = among_candidates(scores, candidates, logits.shape[-1])
    if head.d2t is not None:
        own = torch.arange(len(head.d2t)) + head.d2t
        chances = torch.zeros(len(chances), target.config.vocab_size).index_copy(1, own, chances)
    return chances[skipped:]


if __name__ == "__main__":
    job = torch.load("job.pt")
    target = AutoModelForCausalLM.from_pretrained(job["target"])
    with torch.no_grad():
        states = target(
            torch.tensor([job["text"] + [0] * 8]), output_hidden_states=True
        ).hidden_states
        for folder in Path("heads").iterdir():
            config = json.loads((folder / "config.json").read_text())
            run = z_lab if "dflash_config" in config else speculators
            if config["architectures"] == ["DominoDraftModel"]:
                run = specforge
            previous = torch.tensor([job["text"][-1], *job["drafted"]])
            torch.save(
                run(str(folder), config, target, states, job["text"], previous),
                folder / "drafts.pt",
            )
