"""Format the results of `eagle stats --by`, and the spread over seeds, as tables of text."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.display import (
    JUDGED_COLUMNS,
    METRIC_NAMES,
    Table,
    bounded_column,
    count_column,
    number,
    percent,
    table_of,
)

_SPANS = {"context": "the tokens of context", "position": "the position in the answer"}
_OUTCOMES = ("tokens", "accepted", "rejected")
_OUTCOMES_NOTE = (
    "the share accepted is accepted / (accepted + rejected); a token beyond the tree's end is "
    "neither"
)
_CALIBRATED_NOTE = (
    "--tree auto has already calibrated these probabilities on earlier rounds, unless CUDA graphs "
    "ran the round. For the drafter's own, use a fixed tree"
)


def breakdown_tables(summary: Summary) -> list[Table]:
    found = [_per_span(summary, axis) for axis in _SPANS]
    by_class = summary.get("per_class", {}).items()
    rejected = [(token_label(each), each) for each in summary.get("most_rejected", [])]
    if not summary["plain"]:
        found += [
            _outcomes("Tokens by class", by_class),
            _outcomes("The most rejected tokens", rejected),
        ]
    found += [_calibration(summary), _per_choice(summary), _over_time(summary)]
    found += [_spread(summary.get(f"over_{name}"), name) for name in ("choices", "seeds")]
    return [table for table in found if table.rows or table.notes]


def span_label(span: Summary) -> str:
    return f"{span['start']}-{span['end'] - 1}"


def token_label(token: Summary) -> str:
    return f"id {token['token_id']}" if token["text"] is None else repr(token["text"])


def _per_span(summary: Summary, axis: str) -> Table:
    columns = {name: count_column(name) for name in ("questions", "rounds")}
    spans = [(span_label(each), each) for each in summary.get(f"per_{axis}", [])]
    table = table_of(f"Tau by {_SPANS[axis]}", spans, columns | {"tau": bounded_column("tau")})
    if f"per_{axis}" not in summary or not summary["rounds_near_limit"]:
        return table
    note = (
        "rounds that began so near the token limit that it could cut them short are left out: "
        f"{summary['rounds_near_limit']}"
    )
    return replace(table, notes=[note])


def _outcomes(title: str, named: Sequence[tuple[str, Summary]]) -> Table:
    columns = {name: count_column(name) for name in _OUTCOMES}
    columns["share accepted"] = lambda outcomes: percent(outcomes["rate"])
    return replace(table_of(title, named, columns), notes=[_OUTCOMES_NOTE] if named else [])


def _calibration(summary: Summary) -> Table:
    rows = [
        [number(each["probability"]), number(each["accepted"]), str(each["drafts"])]
        for each in summary.get("calibration", [])
    ]
    title = f"Calibration (mean error {number(summary.get('calibration_error'), 3)})"
    notes = [_CALIBRATED_NOTE] if rows and summary["automatic_tree"] else []
    return Table(title, ["draft probability", "share accepted", "drafts"], rows, notes)


def _per_choice(summary: Summary) -> Table:
    choices = [(f"choice {each['choice']}", each) for each in summary.get("per_choice", [])]
    columns = {"tau": bounded_column("tau"), **JUDGED_COLUMNS, "speedup": bounded_column("speedup")}
    return table_of("Each choice", choices if len(choices) > 1 else [], columns)


def _over_time(summary: Summary) -> Table:
    stretches = [
        (f"{each['start'] + 1}-{each['end']}", each) for each in summary.get("over_time", [])
    ]
    columns = {name: bounded_column(name) for name in ("tau", "speedup")}
    return table_of("Over time, by the answers' order", stretches, columns)


def _spread(spread: Summary | None, over: str) -> Table:
    count = spread["count"] if spread else 0
    rows = [
        [METRIC_NAMES.get(name, name), number(each["mean"], 3), number(each["deviation"], 3)]
        for name, each in (spread or {}).items()
        if name != "count" and count > 1
    ]
    return Table(f"Over {count} {over}", ["", "mean", "standard deviation"], rows)
