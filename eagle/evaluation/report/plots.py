"""The plots of the report, which `eagle.evaluation.plots` also offers to notebooks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from eagle.errors import require
from eagle.evaluation.analysis.metrics import shares
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import COLORS, STYLE, finish, label_columns, label_rows, start
from eagle.evaluation.report.display import (
    ENDING_NAMES,
    PAUSED,
    accuracy_caption,
    groups,
    round_endings,
    run_names,
)

# These colour the parts of one run.
_PART_COLORS = ["#5e4fa2", "#8fb8d8", "#d9d9d9", "#7f7f7f", "#f0c987", "#b5523b"]


@matplotlib.rc_context(STYLE)
def accept_lengths(*summaries: Summary) -> Figure:
    """Plot the share of rounds that emit 1, 2, ... tokens."""
    figure, axes = start("Accept length", "tokens that a round emits", "share of rounds")
    runs, bars = runs_with(summaries, "accept_length_counts"), {}
    for place, (name, color, run) in enumerate(runs):
        counts = np.array(run["accept_length_counts"])
        at, width = beside(len(counts), place, len(runs))
        bars[f"{name} (tau {run['tau']:.2f})"] = axes.bar(
            at + 1, counts / counts.sum(), width, color=color
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish(figure, bars)


@matplotlib.rc_context(STYLE)
def n_alpha(*summaries: Summary) -> Figure:
    """Plot each level's acceptance rate. A tree's line is dashed, because any sibling may match."""
    figure, axes = start("n-alpha", "n: drafted tokens already accepted", "accepted / offered")
    lines = {}
    for name, color, run in runs_with(summaries, "n_alpha"):
        values = np.array(run["n_alpha"], dtype=float)
        if np.isnan(values).all():  # Nothing was ever drafted.
            continue
        low, high = bounds_of(run["intervals"]["n_alpha"] or [None] * len(values))
        kind = {"chain": "chain", "tree": "tree: hit rate", None: "shape unknown"}[
            run["alpha_kind"]
        ]
        style = "o-" if run["alpha_kind"] == "chain" else "s--"
        (lines[f"{name} ({kind})"],) = axes.plot(values, style, color=color, markersize=4)
        axes.fill_between(range(len(values)), low, high, color=color, alpha=0.15, linewidth=0)
    axes.set_ylim(0, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(figure, lines)


@matplotlib.rc_context(STYLE)
def by_group(*summaries: Summary, metric: str = "tau", group: str = "task") -> Figure:
    """Plot one metric for each `task`, `category` or `turn`, with its interval."""
    require(
        group in ("task", "category", "turn"),
        f"group must be task, category or turn, not {group!r}",
    )
    keys = (key for *_, run in runs_with(summaries, "intervals") for key in run["intervals"])
    known = [key for key in dict.fromkeys(keys) if key not in ("n_alpha", "per_position_rate")]
    require(metric in known, f"metric must be one of {', '.join(known)}, not {metric!r}")
    name = metric.replace("_", " ")
    figure, axes = start(f"{name.capitalize()} by {group}", "turn" if group == "turn" else "", name)
    runs, bars = [run for run in runs_with(summaries, metric) if run[2][f"per_{group}"]], {}
    parts = [{name: of for kind, name, of in groups(run) if kind == group} for *_, run in runs]
    labels = list(dict.fromkeys(label for part in parts for label in part))
    for place, ((name, color, _), part) in enumerate(zip(runs, parts, strict=True)):
        at, width = beside(len(labels), place, len(runs))
        at = at[[labels.index(label) for label in part]]
        values = np.array([of.get(metric) for of in part.values()], dtype=float)
        bars[name] = axes.bar(at, values, width, color=color)
        low, high = bounds_of([of["intervals"].get(metric) for of in part.values()])
        axes.vlines(at, low, high, "black", linewidth=1)
    if "accuracy" in metric:
        axes.set_xlabel(accuracy_caption([run for *_, run in runs]), wrap=True)
    label_columns(axes, labels)
    if metric == "tau" or metric.endswith("speedup"):
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")  # This marks plain decoding.
    return finish(figure, bars)


@matplotlib.rc_context(STYLE)
def time_split(*summaries: Summary) -> Figure:
    """Plot the shares of the wall time that the prefill and each phase of a round take."""
    figure, axes = start("Where the time goes", "share of wall time", "")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    parts = {name: run["time_shares"] for name, _, run in runs_with(summaries, "time_shares")}
    return finish(figure, _stack(axes, parts, ["draft", "verify", "other", "prefill", "encoder"]))


@matplotlib.rc_context(STYLE)
def round_cost(*summaries: Summary) -> Figure:
    """Plot a round's cost in baseline steps against its tokens. The summaries need a baseline."""
    figure, axes = start("What a round costs and yields", "plain decoding steps", "")
    runs = {name: run for name, _, run in runs_with(summaries, "diagnosis")}
    parts = {
        name: run["diagnosis"]["round_steps"] or {"not split": run["break_even_tau"]}
        for name, run in runs.items()
    }
    handles = _stack(axes, parts, ["draft", "verify", "other", "not split"])
    if runs:
        taus = [run["tau"] for run in runs.values()]
        (handles["tau"],) = axes.plot(taus, range(len(taus)), "D", color="black", mec="white")
    return finish(figure, handles)


@matplotlib.rc_context(STYLE)
def draft_endings(*summaries: Summary) -> Figure:
    """Plot the reasons why rounds accepted no further token."""
    figure, axes = start("Why rounds end", "share of rounds", "")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    runs = runs_with(summaries, "draft_endings")
    parts = {name: shares(round_endings(run)) for name, _, run in runs}
    return finish(figure, _stack(axes, parts, [*ENDING_NAMES.values(), PAUSED]))


@matplotlib.rc_context(STYLE)
def static_tree(paths: Sequence[Sequence[int]]) -> Figure:
    """Draw the rank paths of a static tree, such as the `paths` of `Model.tune`."""
    nodes = sorted({(), *map(tuple, paths)})
    inner = {path[:-1] for path in nodes[1:]}
    # A leaf takes the next row, and any other node shares the row of its first child.
    rows = dict(
        zip(nodes, accumulate((path not in inner for path in nodes), initial=0), strict=False)
    )
    figure, axes = start(f"A static tree of {len(nodes) - 1} nodes, by rank", "level", "")
    figure.set_figheight(1.2 + 0.25 * rows[nodes[-1]])
    for path in nodes:
        depth, row = len(path), rows[path]
        if path:
            corner = [depth - 1, depth - 1, depth], [rows.get(path[:-1], row), row, row]
            axes.plot(*corner, color=COLORS[-1], linewidth=0.8)
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": COLORS[0]}
        axes.text(depth, row, str(path[-1]) if path else "root", ha="center", va="center", bbox=box)
    axes.set(yticks=[], ylim=(rows[nodes[-1]] + 0.7, -0.7))
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def runs_with(summaries: Sequence[Summary], key: str) -> list[tuple[str, str, Summary]]:
    """Return the runs that have `key`. Each run keeps its colour in every plot."""
    named = enumerate(zip(run_names(summaries), summaries, strict=True))
    return [
        (name, COLORS[n % len(COLORS)], run)
        for n, (name, run) in named
        if run.get(key) or run.get(key) == 0
    ]


def _stack(
    axes: Axes, runs: Mapping[str, Mapping[str, float | None]], order: Sequence[str]
) -> dict[str, Any]:
    left, bars = np.zeros(len(runs)), {}
    for part, color in zip(order, _PART_COLORS, strict=False):
        if any(part in parts for parts in runs.values()):
            widths = np.array([parts.get(part) or 0.0 for parts in runs.values()])
            bars[part] = axes.barh(range(len(runs)), widths, 0.6, left=left, color=color)
            left = left + widths
    label_rows(axes, [*runs])
    margin = 0.6 if len(runs) > 1 else 1.1
    axes.set_ylim(len(runs) - 1 + margin, -margin)
    return bars


def beside(count: int, place: int, runs: int) -> tuple[Any, float]:
    """Return the centres and the width of one run's bars in a grouped bar chart."""
    width = 0.8 / runs
    return np.arange(count) - 0.4 + width * (place + 0.5), width


def bounds_of(intervals: Sequence[Sequence[float] | None]) -> Any:
    return np.array([each or (np.nan, np.nan) for each in intervals]).T
