"""Read a sweep's grid back from its runs: the options in which they differ, and their names."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from eagle.evaluation.analysis.summary import Summary

DEFAULT = "default"  # It stands for an option that a run left unset.


def grid_runs(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the runs that a sweep made for its grid. Baselines and other engines are not."""
    return [each for each in summaries if each.get("swept") is not None]


def swept_options(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """Return the sorted values of each option in which a sweep's runs differ."""
    runs, found = grid_runs(summaries), {}
    for name in dict.fromkeys(name for run in runs for name in run["swept"]):
        values = {value_of(run, name) for run in runs}
        if len(values) > 1:
            found[name] = sorted(values, key=lambda value: (isinstance(value, str), value))
    return found


def value_of(run: Summary, option: str) -> Any:
    value = run["swept"].get(option)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number else DEFAULT if value is None else str(value)


def labelled(summaries: Sequence[Summary]) -> list[Summary]:
    """Give each run what its name needs in order to stand beside the others."""
    return _with_unlike_conditions(_with_grid_labels(summaries))


def unlike_conditions(summaries: Sequence[Summary]) -> list[str]:
    """Return the conditions, such as temperature, in which runs on the same questions differ."""
    values = defaultdict[tuple[str, str], set[str]](set)
    for run in summaries:
        for name, value in run["conditions"].items():
            values[name, run["question_set"]].add(_written(value))
    return list(dict.fromkeys(name for (name, _), seen in values.items() if len(seen) > 1))


def _with_unlike_conditions(summaries: Sequence[Summary]) -> list[Summary]:
    """Mark each run with those conditions, unless its label from a grid already states them."""
    unlike = unlike_conditions(summaries)
    swept = swept_options(summaries)
    runs = []
    for run in summaries:
        marks = [
            f"{name.replace('_', '-')}={_written(value)}"
            for name, value in run["conditions"].items()
            if name in unlike and not (run.get("label") and name in swept)
        ]
        runs.append(run | {"unlike_conditions": marks})
    return runs


def _written(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _with_grid_labels(summaries: Sequence[Summary]) -> list[Summary]:
    """Name each run of a grid by the options in which the runs differ, if those tell them apart."""
    options = swept_options(summaries)
    labels = {
        run["file"]: ", ".join(
            f"{name.replace('_', '-')}={value}"
            for name in options
            if (value := value_of(run, name)) != DEFAULT
        )
        or DEFAULT
        for run in grid_runs(summaries)
    }
    if not options or len({*labels.values()}) < len(labels):
        return list(summaries)
    return [each | {"label": labels.get(each["file"])} for each in summaries]


def comparable(runs: Sequence[Summary], metric: str) -> tuple[list[Summary], str]:
    """Return the runs that have a metric, and its key.

    A prediction stands in only if no run measured the metric, so the two are never mixed.
    """
    for key in (metric, f"predicted_{metric}"):
        if found := [run for run in runs if run.get(key)]:
            return found, key
    return [], metric


def pareto_front(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the lossless runs that none beats in both tau and a round's cost, cheapest first."""
    costed, cost = comparable(summaries, "break_even_tau")
    front: list[Summary] = []
    for run in sorted(costed, key=lambda run: (run[cost], -run["tau"])):
        if not run["lossy"] and (not front or run["tau"] > front[-1]["tau"]):
            front.append(run)
    return front
