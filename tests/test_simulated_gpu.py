"""Decoding, replay and training on a simulated second GPU. tests/serve/ has its server."""

from traceback import extract_stack

import pytest
import torch

from eagle.engine.batch import Batch
from eagle.evaluation import stats
from eagle.train.trainer import Trainer
from tests import support
from tests.simulated_gpu import MixedDevices, UnplannedWait
from tests.support import TOY, counts, eagle, make_request

ON_GPU = ["--base-model-path", TOY / "target", "--device", "cuda:1"]
TREE = {"levels": 3, "nodes": 7, "width": 2}


def load(folder=TOY / "target", **options):
    return support.load_models(folder, device="cuda:1", **options)


def steady_rounds(gpu, engine, rounds=3):
    """Run rounds whose graphs have been captured, under the rule that only events are awaited."""
    stream = engine.stream([make_request([9, 88, 8], 60), make_request([5], 60)])
    for _ in range(3):
        next(stream)
    with gpu.without_waits():
        for _ in range(rounds):
            answers = next(stream)
    stream.close()
    return answers


@pytest.mark.parametrize(
    ("tree", "sampling"), [("plain", {}), (TREE, {"temperature": 0.7, "top_p": 0.9})]
)
def test_a_round_waits_only_after_the_next_has_been_launched(toy, gpu, monkeypatch, tree, sampling):
    wanted = support.toy_engine(toy, tree, **sampling).generate([make_request([9, 88, 8], 60)])[0]
    engine, awaited, run = support.toy_engine(load(), tree, **sampling), [], Batch.launch
    monkeypatch.setattr(
        Batch, "launch", lambda *own: (run(*own), awaited.append(gpu.events_awaited))[0]
    )
    answer = steady_rounds(gpu, support.replace(engine, scores=True, traces=True))[0]
    assert counts(answer)[2] == counts(wanted)[2][:5]
    assert engine.graphs.fault is None
    assert (len(awaited), awaited[0]) == (6, awaited[1])


@pytest.mark.parametrize(
    ("planted", "error"),
    [
        (lambda tokens: tokens.sum().item(), UnplannedWait),
        (lambda tokens: tokens.cpu(), UnplannedWait),
        (lambda tokens: torch.tensor([1], device=tokens.device), UnplannedWait),
        (lambda tokens: tokens[[0]], UnplannedWait),
        (lambda tokens: tokens + torch.ones(1), MixedDevices),
    ],
)
def test_a_planted_wait_or_mix_of_devices_fails(gpu, monkeypatch, planted, error):
    accept = Batch.accept
    monkeypatch.setattr(
        Batch,
        "accept",
        lambda own, tree, *rest, **how: (planted(tree.tokens), accept(own, tree, *rest, **how))[1],
    )
    with pytest.raises(error):
        steady_rounds(gpu, support.toy_engine(load()), 1)


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4"])
def test_other_families_and_block_heads_mix_no_devices(tiny, request, variant):
    support.random_block("head", tiny(variant).models.target.shape, "dspark")
    wanted = support.run(support.make_engine(tiny(variant).models, "head", TREE), [9, 88], 6)
    request.getfixturevalue("gpu")
    engine = support.make_engine(load(tiny(variant).folder), "head", TREE)
    assert counts(support.run(engine, [9, 88], 6)) == counts(wanted)
    assert engine.graphs.fault is None


def test_eval_and_replay(gpu, questions):
    flags = [*ON_GPU, "--ea-model-path", TOY / "eagle3", "--tree", "chain", "--levels", 2]
    flags += ["--question-end", 1]
    limits = ["--max-new-tokens", 7, "--no-repeat-ngram-size", 3, "--no-graphs"]
    assert eagle("eval", *flags, *questions, *limits, "--answer-file", "a.jsonl") == 0
    assert eagle("replay", "a.jsonl", *flags[:-2], "--answer-file", "b.jsonl") == 0
    assert stats("a.jsonl")["tau"] == stats("b.jsonl")["tau"] > 1


@pytest.mark.parametrize("head", [["eagle3", "--recompute"], ["dspark", "--eval-text", "stored"]])
def test_training_reads_from_the_device_once_in_a_step(gpu, monkeypatch, head):
    rows = [support.conversation(f"t{n} t1", "t3 t4 t5 t6") for n in range(3)]
    step, move, reads = Trainer.train_step, gpu.wait, []

    def note(cause):
        reads.append([f.name for f in extract_stack() if "/eagle/" in f.filename][-1])

    def watched(trainer):
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "wait", note if trainer.step else move)
            return step(trainer)

    monkeypatch.setattr(Trainer, "train_step", watched)
    flags = [
        "--data",
        support.write_lines("d.jsonl", rows),
        "--output-dir",
        "head",
        "--head",
        *head,
    ]
    flags += ["--max-steps", 2, "--features", "online", "--eval-tokens", 3, "--attention", "torch"]
    assert eagle("train", *ON_GPU, *flags, "--no-graphs") == 0
    assert reads == ["add_up"]
