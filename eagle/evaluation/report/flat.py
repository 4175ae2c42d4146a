"""Flatten a summary into records of plain values, for CSV files and data frames."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.names import groups, scorer_names
from eagle.utils.terminal import printable

Record = dict[str, Any]
_COUNTS = ("questions", "rounds", "new_tokens", "wall_time")
# A run has these counts only if its answers were scored against references. `cut_turns` counts the
# scored answers that a token limit cut off, and `base_cut_turns` does so for the baseline.
_ACCURACY_COUNTS = ("scored_questions", "scored_turns", "cut_turns", "base_cut_turns")
_RATES_PER_LEVEL = ("n_alpha", "per_position_rate")
# Each of these keys holds a list of counts, which becomes a column for each item. The value here is
# the number of the first column, as in `alpha_0` or `accept_length_counts_1`.
_FIRST_INDEX_OF_LIST = {"alpha": 0, "alpha_num": 0, "accept_length_counts": 1}
_DICTIONARIES = ("time_shares", "round_shares", "draft_endings")


def flatten(summary: Summary) -> Iterator[Record]:
    """Yield a record for each group of a run's questions, such as a task, and then for the run.

    Lists, dictionaries and intervals are spread over keys such as `n_alpha_0`, `time_shares_draft`
    and `tau_low`.
    """
    about_run = {key: summary[key] for key in ("file", "model_id", "lossy", "alpha_kind")}
    if summary["learning"]:
        about_run["learning"] = True
    if summary["replayed"]:
        about_run["replayed"] = True
        about_run["approximate"] = summary["approximate"]

    for kind, name, figures in groups(summary):
        record = {**about_run, "group": kind, "name": name}
        record |= {key: figures[key] for key in _COUNTS}
        if "accuracy" in figures:
            record["scorer"] = scorer_names(summary)
            record |= {key: figures[key] for key in _ACCURACY_COUNTS if key in figures}
        yield record | _flat_rates(figures) | _flat_counts_and_shares(figures)


def write_csv(records: Sequence[Record], file: TextIO) -> None:
    """Write a row for each record. The columns are the union of all the records' keys."""
    columns = dict.fromkeys(column for record in records for column in record)
    writer = csv.DictWriter(file, columns, lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({key: _safe_for_spreadsheets(value) for key, value in record.items()})


def _flat_rates(figures: Figures) -> Record:
    """Return each statistic that has a confidence interval, with its `_low` and `_high` ends."""
    record: Record = {}
    for key, interval in figures["intervals"].items():
        if key not in _RATES_PER_LEVEL:
            record |= flat_interval(key, figures[key], interval)
            continue
        for level, rate in enumerate(figures[key] or []):
            record |= flat_interval(f"{key}_{level}", rate, interval[level] if interval else None)
    return record


def _flat_counts_and_shares(figures: Figures) -> Record:
    record = {}
    for key, first_index in _FIRST_INDEX_OF_LIST.items():
        for index, count in enumerate(figures[key] or [], start=first_index):
            record[f"{key}_{index}"] = count
    for key in _DICTIONARIES:
        for part, value in (figures[key] or {}).items():
            record[f"{key}_{part}"] = value
    return record


def flat_interval(name: str, value: float | None, interval: Sequence[float] | None) -> Record:
    """Return a statistic under `name`, and the ends of its interval under two more keys."""
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _safe_for_spreadsheets(value: object) -> object:
    """Put a quote before a text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
