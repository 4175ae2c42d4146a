"""A table for a paper, in Markdown or LaTeX: methods as rows, and tasks as columns."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eagle.evaluation.analysis.judging import describe_accuracy
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.display import bounded, marked, run_names
from eagle.evaluation.report.grid import labelled
from eagle.utils.terminal import printable

_METRICS = {
    "tau": "tau",
    "accuracy": "accuracy",
    "speedup": "speedup",
    "predicted_speedup": "predicted speedup",
}
_ALL = "all"
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",  # After a row's end, LaTeX would read these two as its arguments.
    "*": "{*}",
}


class _Table(NamedTuple):
    tasks: list[str]
    metrics: list[str]
    rows: list[list[str]]  # A row has its name, and then each metric of each task.


def markdown(*summaries: Summary, intervals: bool = False) -> str:
    """Return the table of `eagle stats --markdown`."""
    table = _table(summaries, intervals)
    header = [f"{_markdown(task)} {metric}" for task in table.tasks for metric in table.metrics]
    rows = [[_markdown(name), *cells] for name, *cells in table.rows]
    lines = [["method", *header], [":--", *["--:"] * len(header)], *rows]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([grid, *map(_markdown, _accuracy_notes(summaries))])


def latex(*summaries: Summary, intervals: bool = False) -> str:
    """Return the `tabular` of `eagle stats --latex`. It needs no package."""
    table = _table(summaries, intervals)
    span = len(table.metrics)
    tasks = [rf"\multicolumn{{{span}}}{{c}}{{{_latex(task)}}}" for task in table.tasks]
    metrics = [r"$\tau$" if name == "tau" else name for name in table.metrics] * len(tasks)

    def row(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{l{'r' * len(metrics)}}}", r"\hline"]
    lines += [row("", *tasks), row("method", *metrics), r"\hline"]
    lines += [row(_latex(name), *cells) for name, *cells in table.rows]
    lines.append(r"\hline")
    across = rf"\multicolumn{{{1 + len(metrics)}}}{{p{{0.9\linewidth}}}}"
    lines += [row(rf"{across}{{\small {_latex(note)}}}") for note in _accuracy_notes(summaries)]
    return "\n".join([*lines, r"\end{tabular}"])


def _accuracy_notes(summaries: Sequence[Summary]) -> list[str]:
    """Return a footnote for each run that has an accuracy."""
    named = zip(run_names(labelled(summaries)), summaries, strict=True)
    return [f"{name}: {describe_accuracy(run)}." for name, run in named if "accuracy" in run]


def _table(summaries: Sequence[Summary], intervals: bool) -> _Table:
    methods = _methods(summaries)
    tasks = list(dict.fromkeys(task for _, figures in methods for task in figures))
    tasks.sort(key=lambda task: task == _ALL)
    keys = [
        key
        for key in _METRICS
        if key == "tau" or any(run.get(key) is not None for run in summaries)
    ]

    def cell(figures: Summary, key: str) -> str:
        return bounded(
            figures.get(key), figures.get("intervals", {}).get(key) if intervals else None
        )

    rows = [
        [name, *(cell(figures.get(task, {}), key) for task in tasks for key in keys)]
        for name, figures in methods
    ]
    return _Table(tasks, [_METRICS[key] for key in keys], rows)


def _methods(summaries: Sequence[Summary]) -> list[tuple[str, dict[str, Summary]]]:
    """Files of one name that answer different question sets are one method, and share a row."""
    summaries = labelled(summaries)
    names = run_names(summaries)
    short = [
        marked(run.get("label") or run["given_name"] or Path(run["file"]).stem, run)
        for run in summaries
    ]
    places = {(name, run["bench_name"]) for name, run in zip(short, summaries, strict=True)}
    names = short if len(places) == len(summaries) else names
    several_sets = len({run["bench_name"] for run in summaries}) > 1
    methods: dict[str, dict[str, Summary]] = {}
    for name, run in zip(names, summaries, strict=True):
        own = run["per_task"] if len(run["per_task"]) > 1 else run["per_category"]
        figures = {run["bench_name"] or _ALL: run} if several_sets else {**own, _ALL: run}
        methods.setdefault(name, {}).update(figures if len(own) > 1 or several_sets else _one(run))
    return list(methods.items())


def _one(run: Summary) -> dict[str, Summary]:
    return {next(iter(run["per_task"]), _ALL): run}


def _markdown(text: str) -> str:
    # An entity is used for the backslash, because some renderers misread \\ before a cell's end.
    escaped = re.sub(r"[`*_\[\]<>|&~$!]", r"\\\g<0>", _one_line(text).replace("\\", "\0"))
    return escaped.replace("\0", "&#92;")


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
