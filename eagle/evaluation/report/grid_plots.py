"""The plots of a sweep's grid. Each takes the summaries of the sweep's runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import (
    COLORS,
    REFERENCE_LINE,
    STYLE,
    finish_plot,
    label_columns,
    label_rows,
    new_plot,
)
from eagle.evaluation.report.formatting import in_words
from eagle.evaluation.report.grid import (
    grid_runs,
    pareto_front,
    runs_with_metric,
    swept_options,
    value_of,
    with_distinguishing_labels,
)
from eagle.evaluation.report.names import require_summaries, run_names

_LOSSY_LABEL = "lossy runs"
_GREY = "#bbbbbb"
_MAX_NUMBERED_CELLS = 120  # A heat map with more cells shows only their colours.
_HEAT_MAP_WIDTH_SHARE = 0.6  # The rows' labels and the colour bar take the rest of the usual width.
_MAX_TICKS = 16
_MAX_LISTED_OPTIONS = 20

_Point = tuple[float, float]


@matplotlib.rc_context(STYLE)
def against(*summaries: Summary, option: str, metric: str = "tau") -> Figure:
    """Plot a metric against one of a sweep's options.

    A line joins the runs that differ only in that option. Lossy runs are drawn as crosses.

    Args:
        *summaries: The results of `stats` for the sweep's runs, as `Model.sweep` returns them.
        option: The name of an option that the sweep varied, such as `levels`.
        metric: `tau` or `speedup`. If no run has a measured speedup, predicted speedups are used.
    """
    runs, options, key = _runs_and_options(summaries, [option], metric)
    values = options[option]
    other_options = [name for name in options if name != option]
    metric_name = in_words(key)
    title = f"{metric_name.capitalize()} by {in_words(option)}"
    figure, axes = new_plot(title, in_words(option), metric_name)

    lines = defaultdict[str, list[_Point]](list)
    lossy_points: list[_Point] = []
    for run in runs:
        point = (values.index(value_of(run, option)), run[key])
        if run["lossy"]:
            lossy_points.append(point)
        else:
            label = ", ".join(f"{in_words(name)}={value_of(run, name)}" for name in other_options)
            lines[label or metric_name].append(point)

    legend = _draw_lines(axes, lines)
    if lossy_points:
        legend[_LOSSY_LABEL] = _draw_points(axes, lossy_points, "x", color="black", markersize=5)

    tick_labels, tick_step = _thinned_ticks(values)
    label_columns(axes, tick_labels, tick_step)
    axes.set_xlim(-0.5, len(values) - 0.5)
    if metric == "speedup":
        axes.axhline(1, **REFERENCE_LINE)  # Plain decoding has a speedup of 1.
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def heat_map(*summaries: Summary, across: str, up: str, metric: str = "tau") -> Figure:
    """Plot a metric over two of a sweep's options, as a heat map.

    If the sweep varied further options, a cell shows the best of its lossless runs. A cell that has
    only lossy runs is marked as such, and has no colour.

    Args:
        *summaries: The results of `stats` for the sweep's runs, as `Model.sweep` returns them.
        across: The name of the swept option on the horizontal axis.
        up: The name of the swept option on the vertical axis.
        metric: `tau` or `speedup`. If no run has a measured speedup, predicted speedups are used.
    """
    runs, options, key = _runs_and_options(summaries, [across, up], metric)
    shape = (len(options[up]), len(options[across]))
    best_lossless = np.full(shape, np.nan)
    best_lossy = np.full(shape, np.nan)
    for run in runs:
        row = options[up].index(value_of(run, up))
        column = options[across].index(value_of(run, across))
        best = best_lossy if run["lossy"] else best_lossless
        best[row, column] = np.fmax(best[row, column], run[key])

    if len(options) <= 2:
        subject = in_words(key).capitalize()
    elif np.isfinite(best_lossy).any():
        subject = f"Best lossless {in_words(key)}"
    else:
        subject = f"Best {in_words(key)}"
    title = f"{subject} by {in_words(across)} and {in_words(up)}"
    figure, axes = new_plot(title, in_words(across), in_words(up))

    image = axes.imshow(
        best_lossless, cmap="viridis", origin="lower", aspect="auto", interpolation="none"
    )
    figure.colorbar(image)
    _write_in_cells(axes, best_lossless, best_lossy)

    column_labels, column_step = _thinned_ticks(options[across])
    label_columns(axes, column_labels, column_step, width_share=_HEAT_MAP_WIDTH_SHARE)
    row_labels, row_step = _thinned_ticks(options[up])
    label_rows(axes, row_labels, row_step)
    return figure


@matplotlib.rc_context(STYLE)
def pareto(*summaries: Summary) -> Figure:
    """Plot each run's tau against the cost of its round, and join the runs that no other beats.

    A run above the dotted line is faster than plain decoding. Each argument is a result of `stats`,
    and must either have a baseline or come from a replay with predicted costs.
    """
    runs_with_tau = [run for run in with_distinguishing_labels(summaries) if run["tau"]]
    runs, cost_key = runs_with_metric(runs_with_tau, "break_even_tau")
    x_label = "cost of a round, in plain steps"
    if cost_key == "predicted_break_even_tau":
        x_label = f"predicted {x_label}"
    figure, axes = new_plot("Tau against the cost of a round", x_label, "tau")

    legend: dict[str, Any] = {}

    def draw(label: str, chosen_runs: Sequence[Summary], style: str, color: str) -> None:
        if chosen_runs:
            points = [(run[cost_key], run["tau"]) for run in chosen_runs]
            legend[label] = _draw_points(axes, points, style, color=color, markersize=4)

    draw("every run", [run for run in runs if not run["lossy"]], "o", _GREY)
    draw(_LOSSY_LABEL, [run for run in runs if run["lossy"]], "x", "black")
    front = pareto_front(runs)
    if front:
        best = max(front, key=lambda run: run["tau"] / run[cost_key])
        best_name = run_names(runs)[runs.index(best)]
        draw("Pareto front", front, "o-", COLORS[0])
        draw(f"most tokens for its cost: {best_name}", [best], "D", COLORS[5])

    if runs:
        # The diagonal tau = cost is the speed of plain decoding. Widen the axes so that a part of
        # the diagonal is visible. Then freeze the limits, so that drawing the diagonal does not
        # change them.
        median_cost = median(run[cost_key] for run in runs)
        axes.update_datalim([(median_cost, median_cost)])
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        legend["plain decoding's speed"] = axes.axline((1, 1), slope=1, **REFERENCE_LINE)
    return finish_plot(figure, legend)


def _runs_and_options(
    summaries: Sequence[Summary], option_names: Sequence[str], metric: str
) -> tuple[list[Summary], dict[str, list[object]], str]:
    """Check a plot's arguments. Return the runs to plot, the swept options and the metric's key."""
    require_summaries(summaries)
    require(metric in ("tau", "speedup"), f"metric must be tau or speedup, not {metric!r}")
    options = swept_options(summaries)
    for name in option_names:
        require(
            name in options,
            f"these runs do not differ in {name!r}; their sweep varied "
            f"{some_of(options, _MAX_LISTED_OPTIONS) or 'nothing'}",
        )
    runs, key = runs_with_metric(grid_runs(summaries), metric)
    require(runs, f"these runs have no {metric}; give stats() each one's baseline")
    return runs, options, key


def _draw_lines(axes: Axes, lines: Mapping[str, list[_Point]]) -> dict[str, Line2D]:
    """Draw labelled lines, and return their legend.

    If there are more lines than colours, all the lines are grey. One extra, coloured line then
    joins the highest point at each x.
    """
    legend = {}
    if len(lines) <= len(COLORS):
        for color, (label, points) in zip(COLORS, lines.items(), strict=False):
            legend[label] = _draw_points(axes, sorted(points), "o-", color=color, markersize=4)
        return legend

    best_at: dict[float, float] = {}
    for points in lines.values():
        line = _draw_points(axes, sorted(points), "o-", color=_GREY, markersize=4)
        legend["the other options held fixed"] = line
        for x, y in points:
            best_at[x] = max(y, best_at.get(x, y))
    legend["the best run"] = _draw_points(axes, sorted(best_at.items()), "o-", color=COLORS[0])
    return legend


def _draw_points(axes: Axes, points: Sequence[_Point], style: str, **properties: Any) -> Line2D:
    (line,) = axes.plot([x for x, _ in points], [y for _, y in points], style, **properties)
    return line


def _write_in_cells(axes: Axes, lossless: NDArray[np.float64], lossy: NDArray[np.float64]) -> None:
    """Write a heat map's values into its cells if they fit, and mark cells with only lossy runs.

    `lossless` holds each cell's best value among the runs that keep the target's distribution, and
    `lossy` its best value among the others. NaN means that the cell has no such run.
    """
    shows_numbers = lossless.size <= _MAX_NUMBERED_CELLS
    for (row, column), value in np.ndenumerate(lossless):
        lossy_value = lossy[row, column]
        if np.isfinite(value) and shows_numbers:
            is_dark_cell = value <= (np.nanmin(lossless) + np.nanmax(lossless)) / 2
            text = f"{value:.2f}"
            color = "white" if is_dark_cell else "black"
        elif np.isnan(value) and np.isfinite(lossy_value):
            text = f"{lossy_value:.2f} (lossy)" if shows_numbers else "lossy"
            color = "black"
        else:
            continue
        axes.text(column, row, text, ha="center", va="center", color=color, size=8)


def _thinned_ticks(values: Sequence[object]) -> tuple[list[str], int]:
    """Label every `step`-th value, so that there are at most `_MAX_TICKS`. Also return `step`."""
    step = math.ceil(len(values) / _MAX_TICKS)
    return [str(value) for value in values[::step]], step
