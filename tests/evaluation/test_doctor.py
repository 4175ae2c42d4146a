"""The doctor names a planted mistake first, and its flags undo it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from eagle.evaluation import stats
from eagle.evaluation.doctor.examination import _nearby_taps
from eagle.heads.storage import BUNDLED_HEAD
from eagle.nn.checkpoint import Checkpoint
from tests import support
from tests.support import TOY, TOY_TARGET, eagle, refusal


def planted(source, tensors=None, **changes):
    folder = Path(shutil.copytree(source, "head"))
    support.edit_json(folder / "config.json", **changes)
    if tensors:
        weights = Checkpoint(source)
        stored = {name: weights.read(name).clone() for name in weights.shapes}
        save_file(stored | tensors(stored), folder / "model.safetensors")
    return ["--ea-model-path", folder]


def theta(value):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": value}, "rope_theta": value}


def scaled_embeddings(factor):
    def scale(stored):
        embeddings, state = stored["fc.weight"].chunk(2, 1)
        return {"fc.weight": torch.cat([embeddings / factor, state], 1)}

    return scale


def with_vocabulary(ids):
    offsets = torch.as_tensor(ids) - torch.arange(len(ids))
    return lambda stored: {"d2t": offsets}


def examined(capsys, *flags):
    capsys.readouterr()
    assert eagle("doctor", *flags, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def toy_run():
    asked = [{"turns": [support.words([n, 3 * n % 96, 8])]} for n in range(5, 90, 3)]
    return [
        *TOY_TARGET,
        "--question-file",
        support.write_lines("q.jsonl", asked),
        "--max-new-tokens",
        32,
    ]


TOY_MISTAKES = {
    "norm": lambda: planted(TOY / "eagle3"),  # It drafts better with norm_output.
    "embedding_scale": lambda: planted(TOY / "eagle1", scaled_embeddings(32**0.5)),
    "draft_vocabulary": lambda: planted(
        TOY / "eagle1", with_vocabulary(range(40)), draft_vocab_size=40
    ),
}


@pytest.mark.parametrize("cause", TOY_MISTAKES)
def test_a_planted_mistake_comes_first_and_its_flags_give_its_tau(toy_run, capsys, cause):
    flags = [*toy_run, *TOY_MISTAKES[cause]()]
    first = examined(capsys, *flags, "--answers", 29)["findings"][0]
    assert first["cause"] == cause
    chain = ["--tree", "chain", "--levels", 4, "--answer-file", "a.jsonl", "--batch-size", 16]
    assert eagle("eval", *flags, *first["flags"], *chain) == 0
    assert stats("a.jsonl")["tau"] == pytest.approx(first["tau"])


def test_a_healthy_head_has_no_finding(toy_run, capsys):
    assert eagle("doctor", *toy_run, "--ea-model-path", TOY / "eagle1") == 0
    assert "No usual mistake" in capsys.readouterr().out


def test_too_few_answers_are_inconclusive_and_name_the_best_candidate(toy_run, capsys):
    flags = [*toy_run, *TOY_MISTAKES["norm"](), "--answers", 4]
    report = examined(capsys, *flags)
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert report["candidate"]["cause"] == "norm"
    assert eagle("doctor", *flags) == 0
    printed = capsys.readouterr().out
    assert "inconclusive: 4 answers" in printed
    assert "The best candidate is norm" in printed
    assert "No usual mistake" not in printed


def test_the_search_reaches_taps_that_no_engine_uses():
    def run(change):
        distance = sum(abs(a - b) for a, b in zip(change["taps"], (5, 12, 26), strict=True))
        return SimpleNamespace(tau=-distance, flags=["--taps", *map(str, change["taps"])])

    trials = SimpleNamespace(taps=(2, 15, 27), run=run)
    assert max(each.tau for each in _nearby_taps(trials, [run({"taps": trials.taps})])) == 0


@pytest.mark.slow
def test_a_stale_map_of_an_own_output_layer_is_named_without_flags(toy_run, capsys):
    head = planted(
        TOY / "eagle3", lambda stored: {"lm_head.weight": stored["lm_head.weight"].roll(1, 0)}
    )
    first = examined(capsys, *toy_run, *head)["findings"][0]
    assert (first["cause"], first["flags"], first["advice"][:3]) == ("draft_vocabulary", [], "d2t")


def test_what_cannot_be_examined_or_changed_is_refused(toy_run, capsys):
    assert "examines a head" in refusal(
        capsys, "doctor", *toy_run, "--drafter", "model", "--drafter-path", TOY / "target"
    )
    flags = ["doctor", *toy_run, "--ea-model-path", TOY / "eagle1"]
    assert "three answers" in refusal(capsys, *flags, "--question-end", 2)
    assert "must be a JSON object" in refusal(capsys, *flags, "--head-config", "[]")
    assert "shape" in refusal(capsys, *flags, "--head-config", '{"intermediate_size": 8}')


REAL_MISTAKES = {
    None: list,
    "rope": lambda: planted(BUNDLED_HEAD, **theta(100.0)),
    "embedding_scale": lambda: planted(BUNDLED_HEAD, scaled_embeddings(24)),
    "draft_vocabulary": lambda: planted(BUNDLED_HEAD, with_vocabulary(range(300, 16684))),
    "template": lambda: ["--chat-template", "llama2"],
}


@pytest.mark.pretrained
@pytest.mark.slow
@pytest.mark.parametrize("cause", REAL_MISTAKES)
def test_the_bundled_head_with_each_mistake(capsys, cause):
    report = examined(capsys, *REAL_MISTAKES[cause]())
    with capsys.disabled():
        print(cause, report)
    assert next((each["cause"] for each in report["findings"]), None) == cause
