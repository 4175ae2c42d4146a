"""Flatten a summary into records, for CSV files and data frames."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.display import groups, scorer_names
from eagle.utils.terminal import printable

Record = dict[str, Any]
_COUNTS = ("questions", "rounds", "new_tokens", "wall_time")
_JUDGED_COUNTS = ("scored_questions", "scored_turns", "cut_turns", "base_cut_turns")
_BREAKDOWNS = ("time_shares", "round_shares", "draft_endings")


def flatten(summary: Summary) -> Iterator[Record]:
    """Yield a record for each group, with keys such as n_alpha_0, tau_low and tau_high."""
    run = {key: summary[key] for key in ("file", "model_id", "lossy", "alpha_kind")}
    if summary["learning"]:
        run["learning"] = True
    if summary["replayed"]:
        run |= {key: summary[key] for key in ("replayed", "approximate")}
    for kind, name, figures in groups(summary):
        record = run | {"group": kind, "name": name} | {key: figures[key] for key in _COUNTS}
        if "accuracy" in figures:
            record["scorer"] = scorer_names(summary)
            record |= {key: figures[key] for key in _JUDGED_COUNTS if key in figures}
        for key, interval in figures["intervals"].items():
            if isinstance(figures[key], list):
                for n, value in enumerate(figures[key]):
                    record |= _bounded(f"{key}_{n}", value, interval and interval[n])
            elif key not in ("n_alpha", "per_position_rate"):
                record |= _bounded(key, figures[key], interval)
        for key, first in (("alpha", 0), ("alpha_num", 0), ("accept_length_counts", 1)):
            record |= {f"{key}_{n}": count for n, count in enumerate(figures[key] or [], first)}
        for key in _BREAKDOWNS:
            record |= {f"{key}_{part}": value for part, value in (figures[key] or {}).items()}
        yield record


def write_csv(summaries: Sequence[Summary], file: TextIO) -> None:
    records = [record for summary in summaries for record in flatten(summary)]
    columns = dict.fromkeys(column for record in records for column in record)
    writer = csv.DictWriter(file, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in each.items()} for each in records)


def _bounded(name: str, value: float | None, interval: Sequence[float] | None) -> Record:
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _inert(value: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
