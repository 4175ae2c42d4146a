"""Format variants as tables of text, and as records for CSV files and data frames.

A variant is one recipe for training a head, decoded in one way, and pooled over its seeds.
"""

from collections.abc import Sequence

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.pooling import (
    COMPARED_FIGURES,
    COULD_BE_CHANCE,
    POOLED_FIGURES,
    TOO_FEW_SEEDS,
)
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.flat import Record, flat_interval
from eagle.evaluation.report.formatting import UNKNOWN, in_words, number
from eagle.evaluation.report.names import with_caveats
from eagle.evaluation.report.table import (
    Column,
    Table,
    column_with_interval,
    count_column,
    table_of,
)

_VERDICT_NOTES = {
    TOO_FEW_SEEDS: f'"{TOO_FEW_SEEDS}" means that other seeds could undo the difference; train '
    "more of them",
    COULD_BE_CHANCE: f'"{COULD_BE_CHANCE}" means that the interval excludes 0, but that among this '
    "many comparisons one may do so by luck",
}


def variant_name(variant: Summary) -> str:
    return with_caveats(variant["label"], variant)


def variant_tables(variants: Sequence[Summary]) -> list[Table]:
    """Return the table of the variants, and then a table of the differences from each reference."""
    columns: dict[str, Column] = {
        "seeds": count_column("seeds"),
        "questions": count_column("questions"),
        "tau": column_with_interval("tau"),
        "tau of each seed": _tau_of_each_seed,
        "speedup": column_with_interval("speedup"),
        "predicted speedup": column_with_interval("predicted_speedup"),
        "accuracy": column_with_interval("accuracy"),
    }
    rows = [(variant_name(variant), variant) for variant in variants]
    title = "Variants (95% intervals over training seeds and questions)"
    tables = [table_of(title, rows, columns, variant_notes(variants))]

    by_reference: dict[str, list[tuple[str, Figures]]] = {}
    for name, variant in rows:
        difference = variant["difference"]
        if difference:
            by_reference.setdefault(difference["versus"], []).append((name, difference))
    return tables + [_differences_table(*comparison) for comparison in by_reference.items()]


def variant_notes(variants: Sequence[Summary]) -> list[str]:
    return [f"{variant['label']}: {note}" for variant in variants for note in variant["notes"]]


def format_difference(difference: Figures, key: str) -> str:
    """Format a difference with its sign and its interval, as in `+0.031 [+0.012, +0.050]`."""
    if difference.get(key) is None:
        return UNKNOWN
    interval = difference["intervals"][key]
    if not interval:
        return f"{difference[key]:+.3f}"
    low, high = interval
    return f"{difference[key]:+.3f} [{low:+.3f}, {high:+.3f}]"


def variant_record(variant: Summary) -> Record:
    """Return a variant's figures as plain values, with intervals under keys such as `tau_low`."""
    record = {key: variant[key] for key in ("variant", "decoding", "lossy", "seeds", "questions")}
    for key in POOLED_FIGURES:
        if key in variant["intervals"]:
            record |= flat_interval(key, variant[key], variant["intervals"][key])

    difference = variant["difference"]
    if difference:
        record["versus"] = difference["versus"]
        for key, verdict in difference["verdicts"].items():
            record |= flat_interval(key, difference[key], difference["intervals"][key])
            record[f"{key}_verdict"] = verdict
    return record


def _tau_of_each_seed(variant: Figures) -> str:
    if variant["seeds"] == 1:
        return UNKNOWN
    return " ".join(number(seed.get("tau"), digits=3) for seed in variant["per_seed"])


def _differences_table(reference: str, rows: Sequence[tuple[str, Figures]]) -> Table:
    columns: dict[str, Column] = {"questions": count_column("questions")}
    for figure in COMPARED_FIGURES:
        key = f"{figure}_difference"
        columns[in_words(key)] = _difference_column(key)
        columns[f"{figure} is"] = _verdict_column(key)

    verdicts = {verdict for _, difference in rows for verdict in difference["verdicts"].values()}
    notes = [note for verdict, note in _VERDICT_NOTES.items() if verdict in verdicts]
    return table_of(f"Paired differences from {reference}", rows, columns, notes)


def _difference_column(key: str) -> Column:
    return lambda difference: format_difference(difference, key)


def _verdict_column(key: str) -> Column:
    return lambda difference: difference["verdicts"].get(key, UNKNOWN)
