"""Read a sweep's grid back from its runs: the options in which they differ, and their names."""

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


def figure_of(run: Summary, metric: str) -> float | None:
    """A replayed run has only a prediction of its speedup and of its round's cost."""
    return run.get(metric) or run.get(f"predicted_{metric}")


def pareto_front(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the runs that no other run beats in both tau and a round's cost, cheapest first."""
    costed = [run for run in summaries if run["tau"] and figure_of(run, "break_even_tau")]
    front: list[Summary] = []
    for run in sorted(costed, key=lambda run: (figure_of(run, "break_even_tau"), -run["tau"])):
        if not front or run["tau"] > front[-1]["tau"]:
            front.append(run)
    return front


def best_first(summaries: Sequence[Summary]) -> list[Summary]:
    """Order runs by their speedup, or else by their speed, or else by their tau."""
    keys = ("speedup", "tokens_per_second", "tau")
    return sorted(summaries, key=lambda run: [-(figure_of(run, key) or 0) for key in keys])
