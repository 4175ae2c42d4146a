"""Format the results of `eagle stats --by`, and the spread over seeds, as tables of text."""

import math
from collections.abc import Sequence

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.formatting import METRIC_NAMES, number, percent
from eagle.evaluation.report.table import (
    JUDGED_COLUMNS,
    Column,
    Table,
    column_with_interval,
    count_column,
    table_of,
)

_BAR_WIDTH = 24
_OUTCOMES_NOTE = (
    "the share accepted is accepted / (accepted + rejected); a token beyond the tree's end is "
    "neither"
)
_CALIBRATED_NOTE = (
    "--tree auto has already calibrated these probabilities on earlier rounds, unless CUDA graphs "
    "ran the round. For the drafter's own, use a fixed tree"
)


def breakdown_tables(summary: Summary) -> list[Table]:
    """Return a table for each breakdown that a summary holds."""
    candidates = [
        _span_table(summary, "context", "Tau by the tokens of context"),
        _span_table(summary, "position", "Tau by the position in the answer"),
    ]
    if not summary["plain"]:
        classes = list(summary.get("per_class", {}).items())
        rejected = [(token_label(token), token) for token in summary.get("most_rejected", [])]
        candidates.append(_outcomes_table("Tokens by class", classes))
        candidates.append(_outcomes_table("The most rejected tokens", rejected))
    candidates += [
        _calibration_table(summary),
        _choices_table(summary),
        _steps_table(summary),
        _over_time_table(summary),
        _spread_table(summary, "choices"),
        _spread_table(summary, "seeds"),
    ]
    return [table for table in candidates if table is not None and (table.rows or table.notes)]


def span_label(span: Figures) -> str:
    """Name a span of positions by its first and last position, as in `16-31`."""
    return f"{span['start']}-{span['end'] - 1}"


def token_label(token: Figures) -> str:
    """Name a token by its quoted text, or by its id if the file has no texts."""
    return f"id {token['token_id']}" if token["text"] is None else repr(token["text"])


def _span_table(summary: Summary, axis: str, title: str) -> Table | None:
    if f"per_{axis}" not in summary:
        return None
    spans = [(span_label(span), span) for span in summary[f"per_{axis}"]]
    columns = {
        "questions": count_column("questions"),
        "rounds": count_column("rounds"),
        "tau": column_with_interval("tau"),
    }
    notes = []
    if summary["rounds_near_limit"]:
        notes.append(
            "rounds that began so near the token limit that it could cut them short are left out: "
            f"{summary['rounds_near_limit']}"
        )
    return table_of(title, spans, columns, notes)


def _outcomes_table(title: str, named_outcomes: Sequence[tuple[str, Figures]]) -> Table | None:
    if not named_outcomes:
        return None
    columns: dict[str, Column] = {
        "tokens": count_column("tokens"),
        "accepted": count_column("accepted"),
        "rejected": count_column("rejected"),
        "share accepted": lambda outcomes: percent(outcomes["rate"]),
    }
    return table_of(title, named_outcomes, columns, notes=[_OUTCOMES_NOTE])


def _calibration_table(summary: Summary) -> Table | None:
    bins = summary.get("calibration")
    if not bins:
        return None
    rows = [
        [number(row["probability"]), number(row["accepted"]), str(row["drafts"])] for row in bins
    ]
    title = f"Calibration (mean error {number(summary['calibration_error'], digits=3)})"
    notes = [_CALIBRATED_NOTE] if summary["automatic_tree"] else []
    return Table(title, ["draft probability", "share accepted", "drafts"], rows, notes)


def _choices_table(summary: Summary) -> Table | None:
    """Return a table with a row for each choice, or None if there is only one.

    With `--num-choices`, every question is answered several times, each time with another seed.
    Choice n consists of the n-th answer to every question.
    """
    choices = summary.get("per_choice", [])
    if len(choices) < 2:
        return None
    named_choices = [(f"choice {choice['choice']}", choice) for choice in choices]
    columns = {
        "tau": column_with_interval("tau"),
        **JUDGED_COLUMNS,
        "speedup": column_with_interval("speedup"),
    }
    return table_of("Each choice", named_choices, columns)


def _steps_table(summary: Summary) -> Table:
    """Return tau at each step of an RL run, with a bar for the drafts that a round accepted."""
    stretches = summary.get("per_step", [])
    full_bar_tau = math.ceil(max([2, *(stretch["tau"] or 1 for stretch in stretches)]))

    def bar(stretch: Figures) -> str:
        accepted = (stretch["tau"] or 1) - 1
        length = round(_BAR_WIDTH * accepted / (full_bar_tau - 1))
        return ("#" * length).ljust(_BAR_WIDTH, ".")

    def label(stretch: Figures) -> str:
        first = stretch["step"]
        last = stretch["last_step"]
        return str(first) if first == last else f"{first}-{last}"

    columns = {"tau": column_with_interval("tau"), f"from 1 to {full_bar_tau}": bar}
    rows = [(label(stretch), stretch) for stretch in stretches]
    return table_of("By training step", rows, columns)


def _over_time_table(summary: Summary) -> Table:
    stretches = [
        (f"{stretch['start'] + 1}-{stretch['end']}", stretch)
        for stretch in summary.get("over_time", [])
    ]
    columns = {"tau": column_with_interval("tau"), "speedup": column_with_interval("speedup")}
    return table_of("Over time, by the answers' order", stretches, columns)


def _spread_table(summary: Summary, repeats: str) -> Table | None:
    """Return a table of the mean and the standard deviation of a run's main statistics.

    `repeats` is "choices" for the spread over each question's repeated answers, or "seeds" for the
    spread over runs that differ only in their seed.
    """
    spread = summary.get(f"over_{repeats}")
    if not spread or spread["count"] < 2:
        return None
    rows = [
        [METRIC_NAMES.get(name, name), number(figure["mean"], 3), number(figure["deviation"], 3)]
        for name, figure in spread.items()
        if name != "count"
    ]
    return Table(f"Over {spread['count']} {repeats}", ["", "mean", "standard deviation"], rows)
