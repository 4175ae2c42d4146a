"""The plots of a sweep's grid. Each takes the `stats` of the sweep's runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import COLORS, STYLE, finish, label_columns, label_rows, start
from eagle.evaluation.report.display import run_names
from eagle.evaluation.report.grid import (
    comparable,
    grid_runs,
    labelled,
    pareto_front,
    swept_options,
    value_of,
)

_LOSSY = "lossy runs"
_MOST_WRITTEN = 120  # A heat map with more cells shows only their colours.
_HEAT_MAP_WIDTH = 0.6  # Its rows' labels and its colour bar take the rest of the usual width.
_MOST_TICKS = 16


@matplotlib.rc_context(STYLE)
def against(*summaries: Summary, option: str, metric: str = "tau") -> Figure:
    """Plot `tau` or `speedup` against a swept option. A line joins runs that differ only in it."""
    runs, options, key = _checked(summaries, [option], metric)
    values, title = options.pop(option), _words(key)
    figure, axes = start(f"{title.capitalize()} by {_words(option)}", _words(option), title)
    lines, lossy = defaultdict[str, list[tuple[int, float]]](list), list[tuple[int, float]]()
    for run in runs:
        rest = ", ".join(f"{_words(name)}={value_of(run, name)}" for name in options)
        point = values.index(value_of(run, option)), run[key]
        (lossy if run["lossy"] else lines[rest or title]).append(point)
    is_crowded, handles = len(lines) > len(COLORS), {}
    for number, (name, points) in enumerate(lines.items()):
        color = "#bbbbbb" if is_crowded else COLORS[number]
        (line,) = axes.plot(*zip(*sorted(points), strict=True), "o-", color=color, markersize=4)
        handles["the other options held fixed" if is_crowded else name] = line
    if is_crowded:
        best = dict(sorted(point for points in lines.values() for point in points))
        (handles["the best run"],) = axes.plot([*best], [*best.values()], "o-", color=COLORS[0])
    if lossy:
        (handles[_LOSSY],) = axes.plot(*zip(*lossy, strict=True), "x", color="black", ms=5)
    label_columns(axes, *_ticks(values))
    axes.set_xlim(-0.5, len(values) - 0.5)
    if metric == "speedup":
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")  # This marks plain decoding.
    return finish(figure, handles)


@matplotlib.rc_context(STYLE)
def heat_map(*summaries: Summary, across: str, up: str, metric: str = "tau") -> Figure:
    """Plot `tau` or `speedup` over two swept options.

    A cell shows the best of its lossless runs. One that has only lossy runs is marked as such, and
    has no colour.
    """
    runs, options, key = _checked(summaries, [across, up], metric)
    cells, lossy = np.full((2, len(options[up]), len(options[across])), np.nan)
    for run in runs:
        at = tuple(options[name].index(value_of(run, name)) for name in (up, across))
        own = lossy if run["lossy"] else cells
        own[at] = np.fmax(own[at], run[key])
    best = "Best lossless" if np.isfinite(lossy).any() else "Best"
    title = f"{best} {_words(key)}" if len(options) > 2 else _words(key).capitalize()
    across_name, up_name = _words(across), _words(up)
    figure, axes = start(f"{title} by {across_name} and {up_name}", across_name, up_name)
    image = axes.imshow(cells, cmap="viridis", origin="lower", aspect="auto", interpolation="none")
    figure.colorbar(image)
    has_room = cells.size <= _MOST_WRITTEN
    for (row, column), value in np.ndenumerate(cells):
        text, color = "", "black"
        if np.isfinite(value) and has_room:
            is_dark = value <= (np.nanmin(cells) + np.nanmax(cells)) / 2
            text, color = f"{value:.2f}", "white" if is_dark else "black"
        elif np.isnan(value) and np.isfinite(lossy[row, column]):
            text = f"{lossy[row, column]:.2f} (lossy)" if has_room else "lossy"
        if text:
            axes.text(column, row, text, ha="center", va="center", color=color, size=8)
    label_columns(axes, *_ticks(options[across]), width_share=_HEAT_MAP_WIDTH)
    label_rows(axes, *_ticks(options[up]))
    return figure


@matplotlib.rc_context(STYLE)
def pareto(*summaries: Summary) -> Figure:
    """Plot each run's tau against the cost of its round. Runs above the dotted line pay."""
    runs, cost = comparable([run for run in labelled(summaries) if run["tau"]], "break_even_tau")
    across = cost.replace("break_even_tau", "cost of a round, in plain steps").replace("_", " ")
    figure, axes = start("Tau against the cost of a round", across, "tau")
    groups = {
        "every run": ([run for run in runs if not run["lossy"]], "o", "#bbbbbb"),
        _LOSSY: ([run for run in runs if run["lossy"]], "x", "black"),
    }
    if front := pareto_front(runs):
        best = max(front, key=lambda run: run["tau"] / run[cost])
        name = run_names(runs)[runs.index(best)]
        groups["Pareto front"] = front, "o-", COLORS[0]
        groups[f"most tokens for its cost: {name}"] = [best], "D", COLORS[5]
    handles = {}
    for name, (chosen, style, color) in groups.items():
        if points := [(run[cost], run["tau"]) for run in chosen]:
            (handles[name],) = axes.plot(*zip(*points, strict=True), style, color=color, ms=4)
    if runs:
        middle_cost = median(run[cost] for run in runs)
        axes.update_datalim([(middle_cost, middle_cost)])  # This keeps the dotted line in view.
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        handles["plain decoding's speed"] = axes.axline(
            (1, 1), slope=1, color="black", linewidth=0.6, linestyle=":"
        )
    return finish(figure, handles)


def _checked(
    summaries: Sequence[Summary], names: Sequence[str], metric: str
) -> tuple[list[Summary], dict[str, list[object]], str]:
    """Return the runs to plot, the swept options, and the key of the metric."""
    run_names(summaries)  # This refuses anything that is not a summary.
    require(metric in ("tau", "speedup"), f"metric must be tau or speedup, not {metric!r}")
    options = swept_options(summaries)
    for name in names:
        require(
            name in options,
            f"these runs do not differ in {name!r}; their sweep varied "
            f"{some_of(options, 20) or 'nothing'}",
        )
    runs, key = comparable(grid_runs(summaries), metric)
    require(runs, f"these runs have no {metric}; give stats() each one's baseline")
    return runs, options, key


def _words(key: str) -> str:
    return key.replace("_", " ")


def _ticks(values: Sequence[object]) -> tuple[list[str], int]:
    """Return the values that get a label, and the step between them."""
    step = math.ceil(len(values) / _MOST_TICKS)
    return [str(value) for value in values[::step]], step
