"""`eagle replay`, `eagle tune` and replayed sweeps, from the command line and from Python."""

import json
import shutil
from pathlib import Path

import pytest

import eagle as package
from eagle.evaluation import difference, plots, stats, tables
from eagle.evaluation.replay.features import Features
from eagle.evaluation.report.grid import pareto_front
from tests import support
from tests.support import TOY, TOY_FLAGS, TOY_TARGET, eagle, read_lines, refusal

HEAD = ["--ea-model-path", TOY / "eagle1"]
CHAIN = [*HEAD, "--tree", "chain", "--device", "cpu"]
REPLAY = ["replay", "plain.jsonl", "--answer-file", "out.jsonl"]


def rounds_in(file):
    return [
        (
            turn["token_ids"],
            turn["stop_reason"],
            turn["reused_tokens"],
            turn["alpha_num"],
            [turn["rounds"][key] for key in ("accepted", "offered", "nodes", "ended_by")],
        )
        for line in read_lines(file)
        for choice in line["choices"]
        for turn in choice["per_turn"]
    ]


def test_a_replay_is_an_ordinary_answer_file_without_times(ours, capsys):
    assert eagle(*REPLAY, *HEAD, "--nodes", 8, "--trace-trees", "--batch-size", 2) == 0
    assert rounds_in("out.jsonl") == rounds_in("eagle.jsonl")
    text = Path("out.jsonl").read_text()
    assert "_time" not in text
    assert '"passed"' not in text
    summary = stats("out.jsonl", "plain.jsonl")
    assert (summary["replayed"], summary["approximate"]) == (True, False)
    assert (summary["tau"], summary["speedup"]) == (stats("eagle.jsonl")["tau"], None)
    assert "were replayed from plain.jsonl" in capsys.readouterr().out
    assert stats("eagle.jsonl", "out.jsonl")["speedup"] is None
    assert tables.turns("out.jsonl").rounds.sum() == len(tables.rounds("out.jsonl"))
    assert eagle("equal", "out.jsonl", "eagle.jsonl") == 0
    assert eagle("report", "out.jsonl", "eagle.jsonl", "--base", "plain.jsonl") == 0
    assert eagle("stats", "out.jsonl", "eagle.jsonl", "--csv") == 0

    Path("out.jsonl").write_text(text[: text.index("\n") + 40])
    assert eagle(*REPLAY, *HEAD, "--nodes", 8, "--trace-trees") == 0
    assert rounds_in("out.jsonl") == rounds_in("eagle.jsonl")


def test_sampling_seeds_stops_and_prompts_come_from_the_file(questions):
    flags = ["--temperature", 0.8, "--top-p", 0.9, "--seed", 5, "--num-choices", 2, "--stop", "t2 "]
    flags += ["--max-new-tokens", 15, "--system-prompt", "t1 t2", "--chat-template", "plain"]
    flags += ["--answer-file", "live.jsonl", "--base-file", "plain.jsonl", "--tree", "static"]
    head = ["--ea-model-path", TOY / "eagle3"]
    assert eagle("eval", *TOY_TARGET, *head, *questions, *flags) == 0
    assert eagle(*REPLAY, *head, "--tree", "static") == 0
    assert rounds_in("out.jsonl") == rounds_in("live.jsonl")
    assert {"stop_string", "max_new_tokens"} <= {each[1] for each in rounds_in("out.jsonl")}


def test_lookup_is_marked_approximate_wherever_it_is_named(ours, capsys):
    assert eagle(*REPLAY, "--drafter", "lookup", "--tree", "chain") == 0
    assert "out.jsonl (approximate)" in capsys.readouterr().out
    assert "out (approximate)" in tables.markdown(stats("out.jsonl"))


def test_released_files_replay_and_a_stored_replay_opens():
    stored = support.ROOT / "tests/data/format-1"
    for name in ("answers", "answers-traced"):
        out = ["--answer-file", f"{name}.jsonl", "--levels", 3]
        assert eagle("replay", stored / f"{name}.jsonl", *out, *TOY_FLAGS, "--tree", "chain") == 0
    assert stats("answers.jsonl")["alpha"] == stats(stored / "answers.jsonl")["alpha"]
    assert stats("answers-traced.jsonl")["failed_turns"] == 2
    summary = stats(stored / "answers-replayed.jsonl")
    assert (summary["rounds"], summary["wall_time"]) == (8, None)
    assert summary["predicted_speedup"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (HEAD, "--tree auto follows live timings"),
        (["--drafter", "none"], "nothing drafts"),
        ([*CHAIN, "--temperature", 1], "another --temperature"),
        ([*CHAIN, "--chat-template", "vicuna"], "differ in chat template"),
        ([*CHAIN, "--accept", "top_k_rule:TopKRule"], "the text depends on the draft"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_its_cause(ours, capsys, flags, cause):
    assert cause in refusal(capsys, *REPLAY, *flags)
    assert not Path("out.jsonl").exists()


def test_files_that_cannot_be_replayed_are_refused(ours, questions, tiny, capsys):
    assert "another target" in refusal(capsys, *REPLAY, "--base-model-path", tiny().folder)
    foreign = support.foreign("theirs.jsonl", new_tokens=[5, 5])
    assert "holds no token ids" in refusal(capsys, "replay", foreign, *REPLAY[2:], *CHAIN)
    flags = ["--temperature", 1, "--accept", "rejection", "--max-new-tokens", 4]
    assert eagle("eval", *TOY_FLAGS, *questions, *flags, "--answer-file", "r.jsonl") == 0
    assert "depends on the draft" in refusal(capsys, "replay", "r.jsonl", *REPLAY[2:], *CHAIN)
    before = Path("eagle.jsonl").read_bytes()
    onto_itself = ["replay", "eagle.jsonl", "--answer-file", "eagle.jsonl", *HEAD, "--nodes", 8]
    assert "different replayed" in refusal(capsys, *onto_itself, "--trace-trees")
    assert Path("eagle.jsonl").read_bytes() == before
    lines = read_lines("plain.jsonl")
    lines[0]["questions"][0] += " t1"
    support.write_lines("plain.jsonl", lines)
    assert "had a prompt of 3 tokens" in refusal(capsys, *REPLAY, *CHAIN)


def test_a_live_file_still_needs_its_times(ours, capsys):
    lines = read_lines("plain.jsonl")
    del lines[1]["choices"][0]["per_turn"][0]["prefill_time"]
    assert "prefill_time" in refusal(capsys, "stats", support.write_lines("plain.jsonl", lines))


@pytest.mark.parametrize("size", [["--nodes", 7], []], ids=["sized", "by-cost"])
def test_a_tuned_trees_predicted_tau_is_that_of_a_live_run(ours, questions, capsys, size):
    assert eagle("tune", "plain.jsonl", "-o", "tree.json", *HEAD, *size, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["held_out"], report["fitted_questions"]) == ([9], 2)
    assert len(json.loads(Path("tree.json").read_text())) == report["nodes"]
    assert report["nodes"] == 7 or not size
    assert report["speedup"] > 0
    flags = ["--tree-choices", "tree.json", "--max-new-tokens", 12, "--question-begin", 2]
    assert eagle("eval", *TOY_FLAGS, *questions, *flags, "--answer-file", "live.jsonl") == 0
    assert report["tau"] == stats("live.jsonl")["tau"]
    assert len(plots.static_tree(report["paths"]).axes[0].texts) == 1 + report["nodes"]


def test_tuning_overwrites_only_a_tree(ours, capsys):
    tune = ["tune", "plain.jsonl", *HEAD, "-o"]
    assert "is not a tree that `eagle tune` wrote" in refusal(capsys, *tune, "plain.jsonl")
    assert "has only 6 nodes" in refusal(capsys, *tune, "t", "--nodes=7", "--levels=2", "--width=2")
    support.write_lines("plain.jsonl", read_lines("plain.jsonl")[:1])
    assert "has one question" in refusal(capsys, *tune, "t")


@pytest.mark.parametrize(
    "command", [["tune", "-o", "tree.json", "--nodes", 3], ["oracle"]], ids=["tune", "oracle"]
)
def test_a_half_written_run_is_said_to_be(ours, capsys, command):
    text = Path("plain.jsonl").read_text()
    Path("torn.jsonl").write_text(text[:-300])
    assert eagle(command[0], "torn.jsonl", *command[1:], *HEAD) == 0
    assert "note: torn.jsonl, line 3 is half written" in capsys.readouterr().out
    support.write_lines("short.jsonl", read_lines("plain.jsonl")[:2])
    assert eagle(command[0], "short.jsonl", *command[1:], *HEAD, "--json") == 0
    notes = json.loads(capsys.readouterr().out)["notes"]
    assert notes == ["short.jsonl holds 2 of its run's 3 questions"]


@pytest.mark.parametrize("replay", [True, False], ids=["replayed", "live"])
def test_a_sweep_covers_only_its_questions_in_a_folder_that_holds_more(questions, replay):
    model = package.load(base_model_path=TOY / "target", ea_model_path=HEAD[1], device="cpu")
    options = {"question_file": "questions.jsonl", "max_new_tokens": 6, "replay": replay}
    (longer,) = model.sweep({"levels": [1]}, **options)
    stored = {file: Path(file).read_bytes() for file in (longer["file"], longer["base_file"])}

    old, new = runs = model.sweep({"levels": [1, 2]}, question_end=2, **options)
    assert [line["question_id"] for line in read_lines(new["file"])] == [7, "b"]
    assert [run["questions"] for run in (old, new, *runs.baselines)] == [2, 2, 2]
    assert not any("of its run's" in note for note in new["notes"])
    page = Path("sweep/report.html").read_text()
    assert "Question b" in page
    assert "Question 9" not in page
    assert "is left out" not in page
    assert stored == {file: Path(file).read_bytes() for file in stored}
    assert stats(new["file"], new["base_file"])["questions"] == 2


def test_a_replayed_sweep_shares_features_and_labels_its_predictions(questions, monkeypatch):
    passes, capture = [], Features.__init__
    monkeypatch.setattr(Features, "__init__", lambda *a, **k: passes.append(1) or capture(*a, **k))
    model = package.load(base_model_path=TOY / "target", device="cpu", max_new_tokens=12)
    heads = [str(TOY / name) for name in ("eagle1", "eagle3")]
    grid = {"ea_model_path": heads, "levels": range(1, 3), "nodes": [2, 4]}
    replayed = model.sweep(grid, question_file="questions.jsonl", replay=True)
    assert len(passes) == 1
    page = Path("sweep/report.html").read_text()
    for title in ("Predicted speedup by levels", "Best tau by", "Tau against the cost of a round"):
        assert f'alt="{title}' in page
    assert "<th>predicted speedup</th>" in page
    assert "levels=2, nodes=4</span></td>" in page
    runs = [run for run in replayed if run["replayed"]]
    assert all(run["speedup"] is None and run["predicted_speedup"] > 0 for run in runs)
    assert "predicted speedup" in tables.latex(*runs)
    assert "predicted_speedup_low" in tables.figures(*runs)
    cells = plots.heat_map(*runs, across="levels", up="nodes").axes[0].images[0].get_array()
    assert cells.max() == max(run["tau"] for run in runs) == pareto_front(runs)[-1]["tau"]

    chosen = runs[-1]
    options = {name: chosen["swept"][name] for name in grid}
    live = model.evaluate(question_file="questions.jsonl", answer_file="live.jsonl", **options)
    again = model.replay("live.jsonl", answer_file="again.jsonl", **options)
    assert live["alpha"] == chosen["alpha"] == again["alpha"]
    assert model.tune("live.jsonl", output="t.json", nodes=3, ea_model_path=heads[1])["tau"] > 1


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("tree = ['chain', 'auto']", "follows live timings"),
        ("nodes = 4\naccept = 'rejection'\ntemperature = 1", "depends on the draft"),
    ],
)
def test_a_grid_that_cannot_be_replayed_stops_before_any_work(questions, capsys, grid, cause):
    Path("grid.toml").write_text(f"[grid]\n{grid}")
    assert cause in refusal(capsys, "sweep", "grid.toml", *TOY_FLAGS, *questions, "--replay")
    assert not Path("grid").exists()


def test_two_runs_get_a_paired_difference(ours, capsys):
    found = difference("eagle.jsonl", "plain.jsonl")
    summary = stats("eagle.jsonl", "plain.jsonl")
    assert found["tau_difference"] == pytest.approx(summary["tau"] - 1)
    assert found["intervals"]["speed_ratio"] == summary["intervals"]["speedup"]
    shutil.copy("eagle.jsonl", "same.jsonl")
    assert difference("eagle.jsonl", "same.jsonl")["intervals"]["tau_difference"] == [0, 0]
    assert eagle("stats", "eagle.jsonl", "same.jsonl", "plain.jsonl") == 0
    table = capsys.readouterr().out.partition("Paired differences")[2].splitlines()
    same, plain = (row for row in table if row.startswith(("same", "plain")))
    assert ("within noise" in same, "lower" in plain) == (True, True)
    assert eagle("stats", "eagle.jsonl", "--versus", "plain.jsonl", "--json") == 0
    assert json.loads(capsys.readouterr().out)["difference"] == found
