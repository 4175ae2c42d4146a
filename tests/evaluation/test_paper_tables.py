import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from eagle.evaluation import stats, tables
from tests.support import eagle, read_lines, refusal, write_lines

NAMES = ["a_b & c%|d\\e", "[x] *y* <b>#1 $2^{3}~`z`", "ends in \\", "\\|"]


def cells(markdown):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for parts in inline for part in parts} == {"text"}
    return ["".join(part.content for part in parts) for parts in inline]


@pytest.fixture
def named(ours):
    return [shutil.copy("eagle.jsonl", f"{name}.jsonl") for name in NAMES]


def test_markdown_has_methods_as_rows_and_keeps_their_names(named, capsys):
    assert eagle("stats", *named, "--base", "plain.jsonl", "--markdown", "--intervals") == 0
    table, summary = cells(capsys.readouterr().out), stats("eagle.jsonl")
    assert table[::3] == ["method", *NAMES]
    assert table[:3] == ["method", "all tau", "all speedup"]
    assert table[4] == "{:.2f} [{:.2f}, {:.2f}]".format(
        summary["tau"], *summary["intervals"]["tau"]
    )


@given(st.text("ab_&%|\\*`[]<>~$#!;()", min_size=1))
def test_any_name_stays_text_in_markdown(recorded, name):
    summary = stats(recorded / "eagle.jsonl") | {"given_name": name}
    assert cells(tables.markdown(summary))[3] == name


def test_one_methods_files_for_several_question_sets_share_a_row(ours):
    for bench in ("gsm8k", "qa"):
        lines = read_lines("eagle.jsonl")
        for line in lines:
            line["run"]["bench_name"] = bench
        Path(bench).mkdir()
        write_lines(f"{bench}/mine.jsonl", lines)
    table = cells(tables.markdown(stats("gsm8k/mine.jsonl"), stats("qa/mine.jsonl")))
    assert table[:4] == ["method", "gsm8k tau", "qa tau", "mine"]
    assert len(table) == 6


def test_latex_escapes_names(named, capsys):
    assert eagle("stats", named[0], "--latex") == 0
    assert r"a\_b \& c\%\textbar{}d\textbackslash{}e & " in capsys.readouterr().out
    assert "not both" in refusal(capsys, "stats", named[0], "--latex", "--markdown")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(named):
    table = tables.latex(*(stats(file, "plain.jsonl") for file in named), intervals=True)
    Path("t.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], check=True, capture_output=True)
    assert Path("t.pdf").stat().st_size
