"""The steps of drawing that several plots share: choosing runs, and placing bars and intervals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import COLORS
from eagle.evaluation.report.names import run_names, scorer_names

_GROUP_WIDTH = 0.8  # A group of bars takes this share of the distance between two groups.


class PlottedRun(NamedTuple):
    name: str
    color: str
    summary: Summary


def plotted_runs(summaries: Sequence[Summary]) -> list[PlottedRun]:
    """Give each run its name, and a colour that depends only on its place among `summaries`."""
    names = run_names(summaries)
    return [
        PlottedRun(names[index], COLORS[index % len(COLORS)], summary)
        for index, summary in enumerate(summaries)
    ]


def runs_with(summaries: Sequence[Summary], key: str) -> list[PlottedRun]:
    """Return the runs that have a value under `key`. A run has the same colour in every plot."""
    return [run for run in plotted_runs(summaries) if run.summary.get(key) not in (None, [], {})]


def grouped_bar_positions(
    num_groups: int, run_index: int, num_runs: int
) -> tuple[NDArray[np.float64], float]:
    """Return the centres and the width of one run's bars, where each group has a bar per run."""
    width = _GROUP_WIDTH / num_runs
    group_starts = np.arange(num_groups) - _GROUP_WIDTH / 2
    return group_starts + width * (run_index + 0.5), width


def interval_ends(intervals: Sequence[Sequence[float] | None]) -> Any:
    """Return an array whose two rows hold the intervals' lower and upper ends. None gives NaN."""
    return np.array([interval or (np.nan, np.nan) for interval in intervals]).T


def draw_band(
    axes: Axes, x: Sequence[float], intervals: Sequence[Sequence[float] | None], color: str
) -> None:
    """Shade the confidence intervals of a line's points."""
    low, high = interval_ends(intervals)
    axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def use_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def accuracy_caption(summaries: Sequence[Summary]) -> str:
    """Return a caption that names the scorer, and counts the judged and the cut-off answers."""
    scored = [summary for summary in summaries if "accuracy" in summary]
    scorers = ", ".join(dict.fromkeys(scorer_names(summary) for summary in scored))
    judged = _count_or_range([summary["scored_turns"] for summary in scored])
    cut = _count_or_range([summary["cut_turns"] for summary in scored])
    return f"scorer: {scorers}; answers judged: {judged}; cut: {cut}"


def _count_or_range(counts: Sequence[Any]) -> str:
    if not counts or None in counts:
        return "unknown"
    if min(counts) == max(counts):
        return str(counts[0])
    return f"{min(counts)} to {max(counts)}"
