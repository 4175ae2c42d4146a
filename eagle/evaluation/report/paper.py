"""A table for a paper, in Markdown or LaTeX, with methods as rows and tasks as columns."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.judging import describe_accuracy
from eagle.evaluation.analysis.pooling import ONE_HEAD, TOO_FEW_SEEDS
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.formatting import UNKNOWN, format_with_interval, in_words
from eagle.evaluation.report.grid import with_distinguishing_labels
from eagle.evaluation.report.names import (
    require_summaries,
    require_variants,
    run_names,
    with_caveats,
)
from eagle.evaluation.report.variant_tables import format_difference
from eagle.utils.terminal import printable

_OPTIONAL_METRICS = ("accuracy", "speedup", "predicted_speedup")
_WHOLE_RUN = "all"  # This heads the columns that cover all of a run's questions.
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # At the start of a row, LaTeX would read [ or * as an argument of the \\ before it.
    "[": "{[}",
    "*": "{*}",
}


_LATEX_SYMBOLS = {"tau": r"$\tau$", "tau difference": r"$\Delta\tau$"}
_VERDICT_MARKS = {"higher": " *", "lower": " *", TOO_FEW_SEEDS: " ?"}


class _PaperTable(NamedTuple):
    metrics_by_task: dict[str, list[str]]
    """The headings of the columns. A "task" may also be a question set or a way to decode."""
    cells: dict[str, list[str]]
    """Maps each method's name to its row: all metrics of the first task, then of the next."""
    footnotes: list[str]


def markdown(*summaries: Summary, intervals: bool = False) -> str:
    """Return a Markdown table with methods as rows and tasks as columns.

    This is the table of `eagle stats --markdown`. Each task has a column for tau, and columns for
    the accuracy and the speedup if any run has them.

    Args:
        *summaries: The results of `stats`, one for each run. Runs that have the same name but
            answer different question sets share a row. They may also be the results of
            `pool_seeds`. Each way of decoding then gets columns, with the differences in tau.
        intervals: Whether to write each figure's 95% interval beside it. Variants always get them.
    """
    table = _paper_table(summaries, intervals)
    headings = [
        f"{_escape_markdown(task)} {metric}"
        for task, metrics in table.metrics_by_task.items()
        for metric in metrics
    ]
    rows = [["method", *headings], [":--"] + ["--:"] * len(headings)]
    rows += [[_escape_markdown(name), *cells] for name, cells in table.cells.items()]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    footnotes = [_escape_markdown(note) for note in table.footnotes]
    return "\n\n".join([grid, *footnotes])


def latex(*summaries: Summary, intervals: bool = False, notes: Sequence[str] = ()) -> str:
    """Return the table of `markdown` as a LaTeX `tabular`, which needs no package.

    This is the table of `eagle stats --latex`. The arguments are the same as for `markdown`. Each
    of `notes` becomes a further footnote.
    """
    table = _paper_table(summaries, intervals)
    task_headings = []
    metric_headings = []
    for task, metrics in table.metrics_by_task.items():
        task_headings.append(rf"\multicolumn{{{len(metrics)}}}{{c}}{{{_escape_latex(task)}}}")
        metric_headings += [_LATEX_SYMBOLS.get(metric, metric) for metric in metrics]

    lines = [
        rf"\begin{{tabular}}{{l{'r' * len(metric_headings)}}}",
        r"\hline",
        _latex_row("", task_headings),
        _latex_row("method", metric_headings),
        r"\hline",
    ]
    for name, cells in table.cells.items():
        with_minus_signs = [re.sub(r"-(?=\d)", "$-$", cell) for cell in cells]
        lines.append(_latex_row(_escape_latex(name), with_minus_signs))
    lines.append(r"\hline")

    full_width_cell = rf"\multicolumn{{{1 + len(metric_headings)}}}{{p{{0.9\linewidth}}}}"
    for note in [*table.footnotes, *notes]:
        lines.append(_latex_row(rf"{full_width_cell}{{\small {_escape_latex(note)}}}", []))
    lines.append(r"\end{tabular}")
    return "\n".join(lines)


def _latex_row(first_cell: str, other_cells: Sequence[str]) -> str:
    return " & ".join([first_cell, *other_cells]) + r" \\"


def _accuracy_notes(summaries: Sequence[Summary]) -> list[str]:
    """Return a footnote for each run that has an accuracy, which says what the accuracy covers."""
    named_runs = zip(run_names(with_distinguishing_labels(summaries)), summaries, strict=True)
    return [f"{name}: {describe_accuracy(run)}." for name, run in named_runs if "accuracy" in run]


def _paper_table(summaries: Sequence[Summary], with_intervals: bool) -> _PaperTable:
    require_summaries(summaries)
    if any("per_seed" in summary for summary in summaries):
        return _table_of_variants(summaries)

    methods = _figures_by_method_and_task(summaries)
    tasks = list(dict.fromkeys(task for by_task in methods.values() for task in by_task))
    tasks.sort(key=lambda task: task == _WHOLE_RUN)  # This moves the whole run's columns last.

    metrics = ["tau"]
    for metric in _OPTIONAL_METRICS:
        if any(run.get(metric) is not None for run in summaries):
            metrics.append(metric)

    cells: dict[str, list[str]] = {name: [] for name in methods}
    for name, by_task in methods.items():
        for task in tasks:
            figures = by_task.get(task, {})
            intervals = figures.get("intervals", {}) if with_intervals else {}
            cells[name] += [
                format_with_interval(figures.get(key), intervals.get(key)) for key in metrics
            ]
    headings = {task: [in_words(metric) for metric in metrics] for task in tasks}
    return _PaperTable(headings, cells, _accuracy_notes(summaries))


def _table_of_variants(variants: Sequence[Summary]) -> _PaperTable:
    """Give each recipe a row, and each way of decoding some columns.

    If there is only one way of decoding, the columns are the tasks instead.
    """
    require_variants(variants)
    rows: dict[str, dict[tuple[str, str], str]] = {}
    for variant in variants:
        row = rows.setdefault(with_caveats(variant["variant"], variant), {})
        by_task = {variant["decoding"]: variant} if variant["decoding"] else _by_task(variant)
        for task, figures in by_task.items():
            for metric, cell in _cells_of_variant(figures).items():
                row[task, metric] = cell

    metrics_by_task: dict[str, list[str]] = {}
    for task, metric in dict.fromkeys(column for row in rows.values() for column in row):
        metrics_by_task.setdefault(task, []).append(metric)
    columns = [(task, metric) for task, metrics in metrics_by_task.items() for metric in metrics]
    cells = {name: [row.get(column, UNKNOWN) for column in columns] for name, row in rows.items()}
    caveats = dict.fromkeys(
        f"{variant['variant']}: {note}."
        for variant in variants
        for note in variant["notes"]
        if note != ONE_HEAD  # The footnote on the seeds says this.
    )
    return _PaperTable(metrics_by_task, cells, [_footnote_on_seeds(variants), *caveats])


def _cells_of_variant(figures: Figures) -> dict[str, str]:
    """Format the figures of a variant, or of one of its tasks, by the headings of their columns."""
    cells = {}
    for metric in ("tau", *_OPTIONAL_METRICS):
        if figures.get(metric) is not None:
            interval = figures["intervals"][metric]
            cells[in_words(metric)] = format_with_interval(figures[metric], interval)

    difference = figures.get("difference")
    if difference and "tau_difference" in difference:
        mark = _VERDICT_MARKS.get(difference["verdicts"]["tau_difference"], "")
        cells["tau difference"] = format_difference(difference, "tau_difference") + mark
    return cells


def _footnote_on_seeds(variants: Sequence[Summary]) -> str:
    """Say what the intervals cover, what the differences are measured from, and what marks mean."""
    sentences = []
    counts = sorted({variant["seeds"] for variant in variants} - {1})
    if counts:
        sentences.append(
            f"Means over {' or '.join(map(str, counts))} training seeds, with 95% intervals over "
            "seeds and questions."
        )
    if len(counts) > 1:
        seeds_by_name = {variant["variant"]: variant["seeds"] for variant in variants}
        listing = "; ".join(f"{name}: {seeds}" for name, seeds in seeds_by_name.items())
        sentences.append(f"The numbers of seeds are {listing}.")
    single_runs = dict.fromkeys(variant["variant"] for variant in variants if variant["seeds"] == 1)
    if single_runs:
        sentences.append(
            f"In these rows the intervals cover only the questions: {'; '.join(single_runs)}."
        )

    versus = {variant["difference"]["versus"] for variant in variants if variant["difference"]}
    references = [variant for variant in variants if variant["label"] in versus]
    names = dict.fromkeys(reference["variant"] for reference in references)
    if references:
        reference_name = references[0]["label"] if len(references) == 1 else "; ".join(names)
        sentences.append(
            f"Differences from {reference_name} are paired. A * marks one beyond the noise, after "
            "Holm's correction, and a ? means that there are too few seeds to tell."
        )
    return " ".join(sentences)


def _figures_by_method_and_task(summaries: Sequence[Summary]) -> dict[str, dict[str, Figures]]:
    """Arrange the runs' statistics into the table's rows and columns.

    If the runs answer several question sets, there is a column for each set. Otherwise there is a
    column for each task.
    """
    summaries = with_distinguishing_labels(summaries)
    has_several_sets = len({run["bench_name"] for run in summaries}) > 1
    methods: dict[str, dict[str, Figures]] = {}
    for name, run in zip(_method_names(summaries), summaries, strict=True):
        by_task = {run["bench_name"] or _WHOLE_RUN: run} if has_several_sets else _by_task(run)
        methods.setdefault(name, {}).update(by_task)
    return methods


def _method_names(summaries: Sequence[Summary]) -> list[str]:
    """Return the name of each run's row.

    A method's runs on different question sets usually have the same file name in different folders.
    Naming a row without the folder lets those runs share it. But if that would put two runs in the
    same cell, the full names are used. Either way, `with_caveats` appends any caveats, such as
    "(lossy)".
    """
    run_names_in_full = run_names(summaries)
    short_names = [
        with_caveats(run.get("label") or run["given_name"] or Path(run["file"]).stem, run)
        for run in summaries
    ]
    cells = {(name, run["bench_name"]) for name, run in zip(short_names, summaries, strict=True)}
    return short_names if len(cells) == len(summaries) else run_names_in_full


def _by_task(run: Summary) -> dict[str, Figures]:
    """Return a run's figures for each task, or else for each category, and for the whole run."""
    for groups in (run["per_task"], run["per_category"]):
        if len(groups) > 1:
            return {**groups, _WHOLE_RUN: run}
    only_task = next(iter(run["per_task"]), _WHOLE_RUN)
    return {only_task: run}


def _escape_markdown(text: str) -> str:
    # A backslash becomes an entity, because some renderers misread \\ before the end of a cell.
    pieces = _one_line(text).split("\\")
    escaped_pieces = [re.sub(r"[`*_\[\]<>|&~$!]", r"\\\g<0>", piece) for piece in pieces]
    return "&#92;".join(escaped_pieces)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
