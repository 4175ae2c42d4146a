"""`eagle eval --server` with a real vLLM, which EAGLE_VLLM_PYTHON must be able to import."""

from pathlib import Path

import torch

import eagle
from eagle.core.target import prefill_text
from tests.support import read_lines, shared

# Two logits tie if they are this close, relative to the largest. vLLM computes in float32 here.
TIE = 1e-5


def evaluate(model, file, **options):
    questions = shared("data/mt_bench/question.jsonl")
    settings = {"question_file": questions, "question_step": 5, "max_new_tokens": 64, "nodes": 16}
    return model.evaluate(answer_file=file, drafter="head", batch_size=8, **settings | options)


@torch.inference_mode()
def gap_at_the_first_difference(model, line, other_line):
    """Return how far apart our logits of the two tokens are, where two lines' texts first part."""
    history = []
    choices = line["choices"][0], other_line["choices"][0]
    for number, question in enumerate(line["questions"]):
        history.append({"role": "user", "content": question})
        ours, theirs = (choice["per_turn"][number]["token_ids"] for choice in choices)
        for place, (our_token, their_token) in enumerate(zip(ours, theirs, strict=False)):
            if our_token != their_token:
                text = torch.tensor([*model.encode(history), *ours[:place]])
                logits = prefill_text(model._models.decoder, text).logits.flatten()
                return float((logits[our_token] - logits[their_token]).abs() / logits.abs().max())
        history.append({"role": "assistant", "content": choices[0]["turns"][number]})
    raise AssertionError(f"question {line['question_id']} has the same text, but other rounds")


def test_a_real_server_gives_the_rounds_of_a_live_run(vllm, model):
    hosted = eagle.load(server=vllm, feature_dir="shared", device="cpu")
    evaluate(hosted, "hosted.jsonl")
    evaluate(model, "live.jsonl")
    gaps = []
    for ours, theirs in zip(read_lines("live.jsonl"), read_lines("hosted.jsonl"), strict=True):
        keys = ("turns", "accept_lengths", "alpha", "alpha_num")
        if any(ours["choices"][0][key] != theirs["choices"][0][key] for key in keys):
            gaps.append(gap_at_the_first_difference(model, ours, theirs))
    print(f"{16 - len(gaps)} of 16 questions have the same rounds; the others part at {gaps}")
    assert len(gaps) <= 1
    assert all(gap < TIE for gap in gaps)

    sampled = evaluate(hosted, "hosted-1.jsonl", temperature=1.0, num_choices=2)
    live = evaluate(model, "live-1.jsonl", temperature=1.0, greedy_draft=True)
    low, high = live["intervals"]["tau"]
    print(
        f"at temperature 1, tau is {sampled['tau']:.3f}; live, it is {live['tau']:.3f} {low, high}"
    )
    assert low < sampled["tau"] < high
    assert not list(Path("shared").iterdir())
