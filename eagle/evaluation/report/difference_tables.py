"""Format the paired differences between runs as a table, with a verdict on each difference."""

from collections.abc import Sequence

from eagle.evaluation.analysis.difference import Difference
from eagle.evaluation.report.formatting import UNKNOWN, in_words
from eagle.evaluation.report.table import (
    Column,
    Table,
    column_with_interval,
    count_column,
    table_of,
)

# The table shows the first of these ratios that any run has. `speed_ratio` is the last resort,
# because raw speeds also differ if the runs were made on different machines.
_SPEED_RATIOS = ("speedup_ratio", "predicted_speed_ratio", "speed_ratio")
# A confidence interval accounts only for the luck of which questions were asked. Each note warns of
# another source of random variation or error, such as the seed with which a drafter was trained.
_NOT_COVERED_NOTES = {
    "training": "runs with other drafter weights also differ by the chance of training. The same "
    "recipe with another seed can be higher or lower too, so compare recipes over several seeds, "
    "with --pool-seeds",
    "order": "a drafter that learns gives other figures in another order of the questions",
    "timing": "each run was timed once, so a change in the machine's speed is not covered",
    "cost_model": "the error of the cost model behind a predicted speed is not covered",
}


def differences_table(
    results: Sequence[Difference | str | None], names: Sequence[str], versus: str
) -> Table | None:
    """Return the table of some runs' differences from the run `versus`, or None if there are none.

    `results` is what `analysis.difference.differences` returns, and `names` names its runs.
    """
    named_differences = []
    notes = []
    for name, result in zip(names, results, strict=True):
        if isinstance(result, dict):
            named_differences.append((name, result))
        elif isinstance(result, str):
            notes.append(f"{name} is left out: {result}")
    if not named_differences and not notes:
        return None

    differences = [difference for _, difference in named_differences]
    if differences:
        notes += _coverage_notes(differences)
    title = f"Paired differences from {versus} (95% intervals over questions)"
    return table_of(title, named_differences, _columns(differences), notes)


def _columns(differences: Sequence[Difference]) -> dict[str, Column]:
    columns = {"questions": count_column("questions")}
    # `_SPEED_RATIOS` is in order of preference. Only the first ratio that some run has is shown.
    for key in _SPEED_RATIOS:
        if any(difference[key] for difference in differences):
            heading = in_words(key)
            columns[heading] = column_with_interval(key)
            columns[f"{heading.removesuffix(' ratio')} is"] = _verdict_column(key, if_equal=1)
            break
    columns["tau difference"] = column_with_interval("tau_difference")
    columns["tau is"] = _verdict_column("tau_difference", if_equal=0)
    return columns


def _verdict_column(key: str, if_equal: float) -> Column:
    """Return a column that says whether each run is higher, lower or within noise in `key`.

    `if_equal` is the value that two equal runs would give: 1 for a ratio, or 0 for a difference. A
    run is within noise if its confidence interval includes that value.
    """

    def verdict(difference: Difference) -> str:
        interval = difference["intervals"][key]
        if not interval:
            return UNKNOWN
        if difference["only_seeds_differ"]:
            return "only the seed differs"
        low, high = interval
        if low <= if_equal <= high:
            return "within noise"
        direction = "higher" if low > if_equal else "lower"
        # `not_covered` lists the sources of random variation that the interval does not account
        # for. It has "training" if the drafters' weights differ, because training them again with
        # another seed could change the verdict.
        if "training" in difference["not_covered"]:
            return f"{direction} for these weights"
        return f"{direction} in this run"

    return verdict


def _coverage_notes(differences: Sequence[Difference]) -> list[str]:
    """Return notes on the limits of the confidence intervals, and on the files that were compared.

    An interval accounts only for the luck of which questions were asked. A difference lists other
    sources of variation, such as timing noise, under `not_covered`.
    """
    sources = {source for difference in differences for source in difference["not_covered"]}
    notes = ["an interval, and so a verdict, covers only the choice of questions"]
    notes += [note for source, note in _NOT_COVERED_NOTES.items() if source in sources]
    for difference in differences:
        notes += difference["notes"]
    return list(dict.fromkeys(notes))
