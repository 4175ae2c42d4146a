import csv
import io
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from eagle.evaluation import plots, stats, tables
from eagle.evaluation.run.grid import read_sweep, settings
from eagle.models.fast_target import FastTarget
from eagle.train.sweeping.plan import plan_training
from tests import support
from tests.support import TOY, TOY_FLAGS, TOY_TARGET, eagle, read_lines, refusal

GRID = f"""
max-new-tokens = 12
peers = true

[[grid]]
ea-model-path = '{TOY / "eagle1"}'
tree = ["chain", "dynamic"]
accept = ["exact", "rejection", "typical"]
temperature = [0, 0.9]

[[grid]]
drafter-path = '{TOY / "target"}'
schedule = "threshold"
confidence-threshold = [0.01, 0.4]

[[grid]]
drafter = ["lookup", "none"]
"""
FILES = """baseline baseline-temperature-0.9 eagle-chain eagle-dynamic eagle-chain-temperature-0.9
    eagle-chain-rejection-temperature-0.9 eagle-chain-typical-lossy-temperature-0.9
    eagle-dynamic-temperature-0.9 eagle-dynamic-typical-lossy-temperature-0.9 lookup-auto
    model-chain-threshold model-chain-threshold-confidence-threshold-0.01 transformers-assisted"""


def test_a_sweep_runs_each_sound_method_once_resumes_and_reports(questions, monkeypatch, capsys):
    loaded, load = [], FastTarget.load
    monkeypatch.setattr(FastTarget, "load", lambda *call: loaded.append(1) or load(*call))
    Path("grid.toml").write_text(GRID)
    sweep = ["sweep", "grid.toml", *TOY_TARGET, *questions]
    assert eagle(*sweep, "--question-end", 2) == 0
    assert len(loaded) == 2  # the target, and the draft model
    assert "skipping" in capsys.readouterr().err
    first = {path: path.read_text() for path in Path("grid").glob("*.jsonl")}
    assert {path.stem for path in first} == set(FILES.split())

    assert eagle(*sweep) == 0
    for path, before in first.items():
        assert path.read_text().startswith(before)
        base = "grid/baseline" + ("-temperature-0.9" if "temperature" in path.stem else "")
        summary = stats(path, f"{base}.jsonl")
        assert (summary["questions"], summary["interleaved"]) == (3, True)
        same = "typical" not in path.stem and "rejection" not in path.stem
        assert (summary["identical_questions"] == 3) == same
        assert f">{path.stem}<" in Path("grid/report.html").read_text()
    peer = "grid/transformers-assisted.jsonl"
    assert (stats(peer)["new_tokens"], stats(peer)["tau"] > 1) == (72, True)
    assert read_lines(peer)[0]["run"]["options"]["scikit_learn"] is True
    assert "was made with a different max_new_tokens" in refusal(
        capsys, *sweep, "--max-new-tokens", 9
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("levels = 3", "needs a [grid] table"),
        ("grid = 3", "needs a [grid] table"),
        ("[grid]\nlevels = []", "no value for levels"),
        ("[grid]\ndtype = ['float32']", "not dtype"),
        ("colour = 1\n[grid]", "unknown options: colour"),
        ("[grid]\nlevels = [0]", "--levels must be between"),
        ("[grid]\naccept = ['best']", "accept"),
        (f"[grid]\nseed = {list(range(20))}\nlevels = {list(range(1, 21))}", "the limit is 256"),
        ("[grid]\ndrafter = ['lookup', 'model']", "with drafter = model: --drafter model needs"),
        ("[grid]\ndrafter='lookup'\nnodes=4\naccept='rejection'\ntemperature=1", "is unsound"),
    ],
)
def test_a_mistake_in_a_grid_is_named_before_any_work(questions, capsys, text, cause):
    Path("grid.toml").write_text(text)
    assert cause in refusal(capsys, "sweep", "grid.toml", *TOY_TARGET, *questions)
    assert not Path("grid").exists()


@pytest.mark.parametrize(
    "file", sorted(support.ROOT.glob("configs/sweeps/*")), ids=lambda f: f.stem
)
def test_the_shipped_sweeps_are_valid(file):
    options, cells, train, distill = read_sweep(file)
    heads = plan_training(train, distill, file, Path(), options.target).cells if train else [None]
    assert len(heads) * len(list(settings(options, cells))) > 4


def test_a_lossy_run_is_marked_wherever_it_appears_and_its_drift_is_the_targets(questions, capsys):
    flags = [*TOY_FLAGS, "--temperature", 1, "--accept", "typical", "--max-new-tokens", 40]
    assert eagle("eval", *flags, *questions, "--paired", "--answer-file", "a.jsonl") == 0
    printed = capsys.readouterr().out
    assert "a.jsonl (lossy)" in printed
    assert "mean log-probability" in printed
    summary = stats("a.jsonl", "a-baseline.jsonl")
    assert summary["lossy"]
    assert not stats("a-baseline.jsonl")["lossy"]
    assert summary["intervals"]["drift"][0] > 0
    assert (
        summary["drift"] == summary["mean_log_probability"] - summary["base_mean_log_probability"]
    )

    stock = AutoModelForCausalLM.from_pretrained(TOY / "target")
    for file in ("a.jsonl", "a-baseline.jsonl"):
        turn = read_lines(file)[0]["choices"][0]["per_turn"][0]
        ids = torch.tensor([[9, 88, 8, *turn["token_ids"]]])
        each = stock(ids).logits[0, 2:-1].log_softmax(-1).gather(1, ids[0, 3:, None])
        assert turn["log_probability"] == pytest.approx(each.sum().item(), abs=1e-3)

    assert set(tables.rounds("a.jsonl").run) == set(tables.figures(summary).index) == {"a (lossy)"}
    assert "(lossy)" in plots.accept_lengths(summary).legends[0].texts[0].get_text()
    assert eagle("report", "a.jsonl", "--base", "a-baseline.jsonl") == 0
    assert ">a (lossy)</a></td>" in Path("report.html").read_text()
    capsys.readouterr()
    assert eagle("stats", "a.jsonl", "--csv") == 0
    assert {row["lossy"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))} == {
        "True"
    }
    assert eagle("generate", "t1", *flags) == 0
    assert "lossy" in capsys.readouterr().err
