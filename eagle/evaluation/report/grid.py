"""Recover a sweep's grid from the summaries of its runs, and name the runs by how they differ.

Runs may differ in *swept options*, which the grid varies, such as `levels`. They may also differ in
*conditions*: settings that change tau or the speed under any method, such as the target, the
temperature or the batch size.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from eagle.evaluation.analysis.summary import Summary

DEFAULT = "default"  # This is shown as the value of an option that a run left unset.


def grid_runs(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the runs that are cells of a sweep's grid, without baselines and other engines."""
    return [summary for summary in summaries if summary.get("swept") is not None]


def swept_options(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """Return each option in which a sweep's runs differ, with its sorted values."""
    runs = grid_runs(summaries)
    names = dict.fromkeys(name for run in runs for name in run["swept"])
    options = {}
    for name in names:
        values = {value_of(run, name) for run in runs}
        if len(values) > 1:
            # Numbers and texts cannot be compared with each other, so the numbers go first.
            options[name] = sorted(values, key=lambda value: (isinstance(value, str), value))
    return options


def value_of(run: Summary, option: str) -> Any:
    """Return a run's value of a swept option, as a number if it is one and otherwise as text."""
    value = run["swept"].get(option)
    if value is None:
        return DEFAULT
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return str(value)


def with_distinguishing_labels(summaries: Sequence[Summary]) -> list[Summary]:
    """Return copies of the summaries, with added keys that let `run_names` tell the runs apart.

    A run of a grid gets a `label` that lists its swept options, such as `levels=4, nodes=16`.

    Settings outside the method, such as the target or the temperature, may vary between the runs
    too. Every run lists those under the key `unlike_conditions`, as in `["temperature=0.7"]`.
    """
    return _with_varying_conditions_listed(_with_grid_labels(summaries))


def unlike_conditions(summaries: Sequence[Summary]) -> list[str]:
    """Name each condition, such as temperature, that varies between runs on one question set."""
    values = defaultdict[tuple[str, str], set[str]](set)
    for run in summaries:
        for name, value in run["conditions"].items():
            values[name, run["question_set"]].add(_as_text(value))
    differing = [name for (name, _), distinct_values in values.items() if len(distinct_values) > 1]
    return list(dict.fromkeys(differing))


def runs_with_metric(runs: Sequence[Summary], metric: str) -> tuple[list[Summary], str]:
    """Return the runs that have a metric, and the key under which they have it.

    If no run measured the metric, the key is `predicted_<metric>`. Measured and predicted values
    are never mixed.
    """
    for key in (metric, f"predicted_{metric}"):
        matching = [run for run in runs if run.get(key)]
        if matching:
            return matching, key
    return [], metric


def pareto_front(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the lossless runs that no other beats in both tau and the cost of a round.

    The run with the cheapest round comes first.
    """
    # The break-even tau is the cost of a round, counted in steps of plain decoding.
    runs, cost_key = runs_with_metric(summaries, "break_even_tau")
    lossless = [run for run in runs if not run["lossy"]]
    front: list[Summary] = []
    for run in sorted(lossless, key=lambda run: (run[cost_key], -run["tau"])):
        if not front or run["tau"] > front[-1]["tau"]:
            front.append(run)
    return front


def _with_varying_conditions_listed(summaries: Sequence[Summary]) -> list[Summary]:
    """Give each run a list such as `["temperature=0.7"]`, under the key `unlike_conditions`.

    The list has a `name=value` for each condition, such as the temperature, that varies between the
    runs. A condition that is already in the run's label is left out.
    """
    varying_names = unlike_conditions(summaries)
    swept = swept_options(summaries)
    runs = []
    for run in summaries:
        settings = []
        for name, value in run["conditions"].items():
            is_in_label = bool(run.get("label")) and name in swept
            if name in varying_names and not is_in_label:
                settings.append(_setting(name, _as_text(value)))
        runs.append(run | {"unlike_conditions": settings})
    return runs


def _with_grid_labels(summaries: Sequence[Summary]) -> list[Summary]:
    """Label each run of a grid with its swept options, provided that those tell the runs apart."""
    options = swept_options(summaries)
    labels = {run["file"]: _grid_label(run, options) for run in grid_runs(summaries)}
    are_distinct = len(set(labels.values())) == len(labels)
    if not options or not are_distinct:
        return list(summaries)
    return [summary | {"label": labels.get(summary["file"])} for summary in summaries]


def _grid_label(run: Summary, options: Iterable[str]) -> str:
    """Return a label such as `levels=4, nodes=16`, without the options that the run left unset."""
    values = {name: value_of(run, name) for name in options}
    settings = [_setting(name, value) for name, value in values.items() if value != DEFAULT]
    return ", ".join(settings) or DEFAULT


def _setting(option: str, value: object) -> str:
    return f"{option.replace('_', '-')}={value}"


def _as_text(value: object) -> str:
    """Write a value as text, so that 1.0 and 1 are the same."""
    return f"{value:g}" if isinstance(value, float) else str(value)
