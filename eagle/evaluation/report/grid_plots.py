"""The plots of a sweep's grid. Each takes the `stats` of the sweep's runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import COLORS, STYLE, finish, shortened, start
from eagle.evaluation.report.display import run_names
from eagle.evaluation.report.grid import (
    figure_of,
    grid_runs,
    labelled,
    pareto_front,
    swept_options,
    value_of,
)

_MOST_WRITTEN = 120  # A heat map with more cells shows only their colours.


@matplotlib.rc_context(STYLE)
def against(*summaries: Summary, option: str, metric: str = "tau") -> Figure:
    """Plot `tau` or `speedup` against a swept option. A line joins runs that differ only in it."""
    runs, options, title = _checked(summaries, [option], metric)
    values = options.pop(option)
    figure, axes = start(f"{title.capitalize()} by {option}", option, title)
    lines = defaultdict[str, list[tuple[int, float]]](list)
    for run in runs:
        rest = ", ".join(f"{name}={value_of(run, name)}" for name in options)
        lines[rest or title].append((values.index(value_of(run, option)), _figure(run, metric)))
    is_crowded, handles = len(lines) > len(COLORS), {}
    for number, (name, points) in enumerate(lines.items()):
        color = "#bbbbbb" if is_crowded else COLORS[number]
        (line,) = axes.plot(*zip(*sorted(points), strict=True), "o-", color=color, markersize=3)
        handles["the other options held fixed" if is_crowded else name] = line
    if is_crowded:
        best = dict(sorted(point for points in lines.values() for point in points))
        (handles["the best run"],) = axes.plot([*best], [*best.values()], "o-", color=COLORS[0])
    _ticks(axes.xaxis, values)
    if metric == "speedup":
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")  # This marks plain decoding.
    return finish(figure, handles)


@matplotlib.rc_context(STYLE)
def heat_map(*summaries: Summary, across: str, up: str, metric: str = "tau") -> Figure:
    """Plot `tau` or `speedup` over two swept options. A cell of several runs shows their best."""
    runs, options, title = _checked(summaries, [across, up], metric)
    cells = np.full((len(options[up]), len(options[across])), np.nan)
    for run in runs:
        at = tuple(options[name].index(value_of(run, name)) for name in (up, across))
        cells[at] = np.fmax(cells[at], _figure(run, metric))
    title = f"Best {title}" if len(options) > 2 else title.capitalize()
    figure, axes = start(f"{title} by {across} and {up}", across, up)
    image = axes.imshow(cells, cmap="viridis", origin="lower", aspect="auto", interpolation="none")
    figure.colorbar(image)
    for (row, column), value in np.ndenumerate(cells if cells.size <= _MOST_WRITTEN else []):
        if np.isfinite(value):
            color = "black" if value > (np.nanmin(cells) + np.nanmax(cells)) / 2 else "white"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=color, size=8)
    _ticks(axes.xaxis, options[across])
    _ticks(axes.yaxis, options[up])
    return figure


@matplotlib.rc_context(STYLE)
def pareto(*summaries: Summary) -> Figure:
    """Plot each run's tau against the cost of its round. Runs above the dotted line pay."""
    runs = [run for run in labelled(summaries) if figure_of(run, "break_even_tau") and run["tau"]]
    cost = _title(runs, "break_even_tau").replace("break_even_tau", "cost of a round")
    figure, axes = start("Tau against the cost of a round", f"{cost}, in plain steps", "tau")
    handles = {}
    if runs:
        names = dict(zip((run["file"] for run in runs), run_names(runs), strict=True))
        front = pareto_front(runs)
        best = max(front, key=lambda run: run["tau"] / _figure(run, "break_even_tau"))
        for name, chosen, style, color in (
            ("every run", runs, "o", "#bbbbbb"),
            ("Pareto front", front, "o-", COLORS[0]),
            (f"most tokens for its cost: {names[best['file']]}", [best], "D", COLORS[5]),
        ):
            points = [(_figure(run, "break_even_tau"), run["tau"]) for run in chosen]
            (handles[name],) = axes.plot(*zip(*points, strict=True), style, color=color, ms=4)
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        handles["plain decoding's speed"] = axes.axline(
            (1, 1), slope=1, color="black", linewidth=0.6, linestyle=":"
        )
    return finish(figure, handles)


def _checked(
    summaries: Sequence[Summary], names: Sequence[str], metric: str
) -> tuple[list[Summary], dict[str, list[object]], str]:
    run_names(summaries)  # This refuses anything that is not a summary.
    require(metric in ("tau", "speedup"), f"metric must be tau or speedup, not {metric!r}")
    options = swept_options(summaries)
    for name in names:
        require(
            name in options,
            f"these runs do not differ in {name!r}; their sweep varied "
            f"{some_of(options, 20) or 'nothing'}",
        )
    runs = [run for run in grid_runs(summaries) if figure_of(run, metric)]
    require(runs, f"these runs have no {metric}; give stats() each one's baseline")
    return runs, options, _title(runs, metric)


def _title(runs: Sequence[Summary], metric: str) -> str:
    return metric if all(run.get(metric) for run in runs) else f"predicted {metric}"


def _figure(run: Summary, metric: str) -> float:
    return figure_of(run, metric) or np.nan


def _ticks(axis: matplotlib.axis.Axis, values: Sequence[object]) -> None:
    step = -(-len(values) // 16)
    texts = [shortened(str(value), 18) for value in values[::step]]
    is_long = axis is axis.axes.xaxis and sum(map(len, texts)) > 48
    slant: dict[str, Any] = {"rotation": 25, "ha": "right"} if is_long else {}
    axis.set_ticks(range(0, len(values), step), texts, **slant)
