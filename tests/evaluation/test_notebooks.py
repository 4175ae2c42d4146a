"""The tables and plots, and the notebooks that stand on them."""

from pathlib import Path

import nbclient
import nbformat
import pytest

from eagle import EagleError
from eagle.evaluation import plots, stats, tables
from tests.support import ROOT, TOY, foreign, read_lines

NOTEBOOKS = ROOT / "evaluation" / "notebooks"


def test_the_tables_hold_what_the_statistics_pool(ours):
    summary = stats("eagle.jsonl", "plain.jsonl")
    rounds, turns = (table("eagle.jsonl", "plain.jsonl") for table in (tables.rounds, tables.turns))
    assert rounds.groupby("run").accept_length.mean().to_dict() == {
        "eagle": summary["tau"],
        "plain": 1,
    }
    own = rounds[rounds.run == "eagle"]
    assert own.ended_by.value_counts().to_dict() == {
        k: n for k, n in summary["draft_endings"].items() if n
    }
    answer = read_lines("eagle.jsonl")[1]["choices"][0]["turns"][0]
    assert "".join(own[own.question_id == "b"].text) == answer[answer.index(" ") :]
    assert turns[turns.run == "eagle"].rounds.sum() == summary["rounds"]
    assert tables.figures(summary).loc["eagle", "speedup"] == summary["speedup"]
    by_turn = tables.figures(summary, group="turn")
    assert by_turn.loc["eagle", "tau"].tolist() == [turn["tau"] for turn in summary["per_turn"]]
    assert tables.figures(summary, group="task").empty
    assert tables.levels(summary).alpha_num.tolist() == summary["alpha_num"]


def test_a_foreign_file_has_the_columns_that_it_can_fill():
    file = foreign(
        "sb.jsonl", new_tokens=[5, 5], decoding_steps=[2, 2], accept_lengths=[4, 1, 2, 3]
    )
    assert tables.rounds(file)[["turn", "accept_length"]].values.tolist() == [
        [1, 4],
        [1, 1],
        [2, 2],
        [2, 3],
    ]
    assert tables.turns(file).tau.tolist() == [2.5, 2.5]


def test_a_table_warns_of_a_half_written_line(ours):
    Path("torn.jsonl").write_bytes(Path("eagle.jsonl").read_bytes()[:-9])
    with pytest.warns(UserWarning, match="line 3 is half written"):
        assert len(tables.turns("torn.jsonl")) == 3


def test_the_plots_draw_the_summarys_values(ours):
    summary = stats("eagle.jsonl", "plain.jsonl")
    heights = [
        bar.get_height() * summary["rounds"]
        for bar in plots.accept_lengths(summary).axes[0].patches
    ]
    assert heights == pytest.approx(summary["accept_length_counts"])
    curve = plots.n_alpha(summary)
    assert curve.axes[0].lines[0].get_ydata()[0] == summary["n_alpha"][0]
    assert "hit rate" in curve.legends[0].get_texts()[0].get_text()
    cost = sum(bar.get_width() for bar in plots.round_cost(summary).axes[0].patches)
    assert cost == pytest.approx(summary["break_even_tau"])


def test_a_mistake_in_a_notebook_is_named(ours):
    with pytest.raises(EagleError, match=r"metric must be one of tau, .* not 'speedup'"):
        plots.by_group(stats("plain.jsonl"), metric="speedup")
    for function in (plots.n_alpha, tables.figures):
        with pytest.raises(EagleError, match=r"stats\('eagle.jsonl'\)"):
            function("eagle.jsonl")


@pytest.mark.slow
def test_the_tuning_notebook_goes_from_a_baseline_to_a_tree(questions, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(NOTEBOOKS / "tuning.ipynb", as_version=4)
    model = {"base_model_path": str(TOY / "target"), "ea_model_path": str(TOY / "eagle1")}
    asked = {"question_file": "questions.jsonl", "max_new_tokens": 16}
    notebook.cells[1].source += f"\nMODEL, QUESTIONS = {model}, {asked}"
    nbclient.NotebookClient(notebook, timeout=300).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/svg+xml" in data for data in shown) == 2
    assert stats("tuning/tuned.jsonl")["tau"] > 1


@pytest.mark.parametrize("name", ["acceptance", "speedup", "comparison", "tokens"])
def test_a_notebook_runs_on_the_sample_without_torch(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("import sys; assert 'torch' not in sys.modules")
    )
    resources = {"metadata": {"path": NOTEBOOKS}}
    nbclient.NotebookClient(notebook, timeout=120, resources=resources).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/svg+xml" in data for data in shown) >= 2
    assert sum("text/html" in data for data in shown) >= 2
