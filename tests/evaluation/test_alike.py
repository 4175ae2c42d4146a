"""Runs, sources, baselines, predictions and lossy rules are never taken for one another."""

import json
import shutil
from pathlib import Path

import pytest

import eagle as package
from eagle.evaluation import difference, plots, stats
from eagle.evaluation.analysis.summary import stats_of
from eagle.evaluation.report.grid import pareto_front
from eagle.evaluation.report.ranking import leaderboard, rankings
from tests.evaluation.test_report import Page
from tests.support import TOY, TOY_FLAGS, TOY_QUESTIONS, eagle, read_lines, refusal, write_lines

REPLAY = [*TOY_FLAGS, "--tree", "chain", "--answer-file", "r.jsonl"]
SHORT = {"question_file": "questions.jsonl", "max_new_tokens": 12}


@pytest.fixture(scope="module")
def model():
    return package.load(base_model_path=TOY / "target", ea_model_path=TOY / "eagle1", device="cpu")


def ranked(*files):
    found = rankings(stats_of(files, [None] * len(files), {}))
    return [(each.figure, [Path(run["file"]).stem for run in each.runs]) for each in found]


def retimed(source, name, factor):
    """The same answers from a machine that takes `factor` times as long."""
    lines = read_lines(source)
    for line in lines:
        line["run"].pop("base_file", None)
        line["choices"][0]["wall_time"] = [
            factor * each for each in line["choices"][0]["wall_time"]
        ]
    return write_lines(name, lines)


@pytest.mark.parametrize("other", [{"question_id": 99}, {"answer_id": "another run's"}])
def test_a_replay_never_joins_that_of_another_file(ours, capsys, other):
    assert eagle("replay", "plain.jsonl", *REPLAY) == 0
    before = Path("r.jsonl").read_bytes()
    write_lines(
        "b.jsonl",
        [line | other if n == 0 else line for n, line in enumerate(read_lines("plain.jsonl"))],
    )
    assert "is a replay of other answers (plain.jsonl)" in refusal(
        capsys, "replay", "b.jsonl", *REPLAY
    )
    assert eagle("replay", shutil.move("plain.jsonl", "moved.jsonl"), *REPLAY) == 0
    assert Path("r.jsonl").read_bytes() == before


def test_a_replay_has_its_sources_type_and_is_as_incomplete(questions):
    flags = [*TOY_FLAGS, *questions, "--drafter", "none", "--max-new-tokens", 6]
    assert eagle("eval", *flags, "--dtype", "float64", "--answer-file", "a.jsonl") == 0
    write_lines("a.jsonl", read_lines("a.jsonl")[:2])
    assert eagle("replay", "a.jsonl", *REPLAY) == 0
    assert read_lines("r.jsonl")[0]["run"]["options"]["dtype"] == "float64"
    assert "r.jsonl holds 2 of its run's 3 questions" in stats("r.jsonl")["notes"]


def test_ids_that_contradict_their_text_are_not_replayed(ours, capsys):
    lines = read_lines("plain.jsonl")
    lines[1]["choices"][0]["per_turn"][0]["token_ids"][3] += 1
    assert "do not give its text" in refusal(
        capsys, "replay", write_lines("a.jsonl", lines), *REPLAY
    )


def test_a_sweeps_baselines_stand_apart_from_its_runs(model, questions):
    runs = model.sweep({"seed": [0, 1, 2]}, tree="chain", temperature=1, **SHORT)
    assert [run["swept"]["seed"] for run in runs] == [0, 1, 2]
    assert [(run["file"], run["tau"]) for run in runs.baselines] == [
        (run["base_file"], 1) for run in runs
    ]


def test_a_sweep_with_changed_options_names_a_flag_that_it_has(model, questions):
    model.sweep({"levels": [2]}, **SHORT)
    with pytest.raises(package.EagleError, match="choose another --output-dir"):
        model.sweep({"levels": [2]}, **SHORT | {"max_new_tokens": 5})


def test_a_trace_has_each_nodes_own_probability_and_an_older_one_keeps_its_meaning(ours):
    tree = read_lines("eagle.jsonl")[0]["choices"][0]["per_turn"][0]["trees"][0]
    pairs = list(zip(tree["probabilities"], tree["parents"], strict=True))[1:]
    assert any(own > tree["probabilities"][parent] for own, parent in pairs)
    assert any(round(own, 4) != own for own, _ in pairs)
    older = TOY.with_name("format-1") / "answers-traced.jsonl"
    for file, meaning in (
        ("eagle.jsonl", "that token after its parent"),
        (older, "its whole path"),
    ):
        assert eagle("report", file) == 0
        assert meaning in Page().text


def test_paired_runs_from_two_machines_are_ranked_by_their_own_speedups(ours):
    for name, machine, own in (("slow", 3, 0.5), ("fast", 1, 1)):
        retimed("eagle.jsonl", f"{name}.jsonl", machine * own)
        retimed("plain.jsonl", f"{name}-baseline.jsonl", machine)
    assert ranked("fast.jsonl", "slow.jsonl") == [("speedup", ["slow", "fast"])]
    found = difference("fast.jsonl", "slow.jsonl")
    assert (found["speed_ratio"], found["speedup_ratio"]) == pytest.approx((1.5, 0.5))
    assert eagle("report", "fast.jsonl", "slow.jsonl") == 0
    assert "Paired differences from slow" in Page().text
    assert "0.500 [0.50, 0.50]lower" in Page().text


def test_a_verdict_between_two_trainings_says_what_its_interval_covers(ours, capsys):
    """The second head stands for the same recipe with another seed, which came out better."""
    lines = read_lines("eagle.jsonl")
    for line in lines:
        line["run"]["options"]["head_fingerprint"] = "another seed's"
        for turn in line["choices"][0]["per_turn"]:
            turn["accept_lengths"][0] += 5
            turn["token_ids"] += [1] * 5
            turn["token_texts"] += ["a"] * 5
        line["choices"][0]["new_tokens"] = [n + 5 for n in line["choices"][0]["new_tokens"]]
    write_lines("reseeded.jsonl", lines)
    assert difference("reseeded.jsonl", "eagle.jsonl")["not_covered"] == ["training", "timing"]
    assert difference("plain.jsonl", "eagle.jsonl")["not_covered"] == ["timing"]
    files = "eagle.jsonl", "reseeded.jsonl"
    assert eagle("stats", *files) == eagle("report", *files) == 0
    printed = capsys.readouterr().out
    assert "higher for these weights" in printed
    for text in (printed, Page().text):
        assert "covers only the choice of questions" in text
        assert "The same recipe with another seed can be higher or lower too" in text


def test_a_difference_from_a_half_written_run_says_so(ours):
    Path("torn.jsonl").write_text(Path("plain.jsonl").read_text()[:-300])
    assert "line 3 is half written" in difference("eagle.jsonl", "torn.jsonl")["notes"][0]


def test_other_questions_and_too_few_are_both_said(ours, capsys):
    write_lines("other.jsonl", [line | {"questions": ["t1"]} for line in read_lines("eagle.jsonl")])
    assert [names for _, names in ranked("eagle.jsonl", "other.jsonl")] == [["eagle"], ["other"]]
    assert (
        eagle("report", "eagle.jsonl", "other.jsonl")
        == eagle("stats", "eagle.jsonl", "other.jsonl")
        == 0
    )
    assert "answer different questions, and are ranked apart" in Page().text
    printed = capsys.readouterr().out
    assert "other is left out: other.jsonl and eagle.jsonl answer different questions" in printed
    assert all("fewer than 10 questions" in text for text in (printed, Page().text))


def test_predicted_and_measured_speedups_are_never_mixed(model):
    write_lines("questions.jsonl", TOY_QUESTIONS)
    replayed = model.sweep({"levels": [1, 2]}, tree="chain", replay=True, **SHORT)
    (ranking,) = rankings([*replayed, *replayed.baselines])
    rows = leaderboard(ranking, {run["file"]: run["file"] for run in ranking.runs}).rows
    assert [row[1] for row in rows if "baseline" in row[0]] == ["1.000"]
    assert [float(row[1][:5]) for row in rows] == sorted(
        (float(row[1][:5]) for row in rows), reverse=True
    )
    images = Page("sweep/report.html").images()
    assert b"levels=2" in images["Predicted speedup by turn"]
    assert not any(b"baseline" in image for image in images.values())

    live = model.sweep({"levels": [1, 2]}, tree="chain", **SHORT)
    measured, predicted = rankings([*live, *replayed, *live.baselines])
    assert (measured.figure, predicted.figure) == ("speedup", "predicted_speedup")
    assert [len(each.runs) for each in (measured, predicted)] == [3, 3]
    axes = plots.against(*live, *replayed, option="levels", metric="speedup").axes[0]
    assert axes.get_title("left") == "Speedup by levels"
    assert list(axes.lines[0].get_ydata()) == [run["speedup"] for run in live]


def test_a_lossy_run_never_wins_and_is_marked(model, questions):
    grid = {"accept": ["exact", "typical"], "levels": [1, 3]}
    runs = model.sweep(grid, tree="chain", temperature=1.5, posterior_alpha=0, **SHORT)
    assert max(runs, key=lambda run: run["tau"])["lossy"]
    assert not any(run["lossy"] for run in [*pareto_front(runs), *rankings(runs)[0].runs[:2]])
    cells = [
        text.get_text()
        for text in plots.heat_map(*runs, across="levels", up="accept").axes[0].texts
    ]
    assert ["lossy" in cell for cell in cells] == [False, False, True, True]
    for figure in (plots.pareto(*runs), plots.against(*runs, option="levels")):
        assert "lossy runs" in [text.get_text() for text in figure.legends[0].texts]


def test_tuning_replaces_its_own_tree_but_not_a_hand_written_one(ours, capsys):
    tune = ["tune", "plain.jsonl", *TOY_FLAGS, "--nodes", 2, "-o", "tree.json"]
    assert eagle(*tune) == eagle(*tune) == 0
    Path("tree.json").write_text(mine := json.dumps([[0], [1], [2]]) + "\n")
    assert "choose another -o" in refusal(capsys, *tune)
    assert Path("tree.json").read_text() == mine
