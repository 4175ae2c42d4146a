"""The main plots of the report, which `eagle.evaluation.plots` also offers to notebooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from eagle.errors import require
from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.metrics import shares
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
from eagle.evaluation.report.drawing import (
    accuracy_caption,
    draw_band,
    grouped_bar_positions,
    interval_ends,
    runs_with,
    use_integer_ticks,
)
from eagle.evaluation.report.endings import ENDING_NAMES, PAUSED, round_endings
from eagle.evaluation.report.formatting import in_words
from eagle.evaluation.report.names import groups

# The segments of a stacked bar have their own colours, so that they are not mistaken for runs.
_SEGMENT_COLORS = ["#5e4fa2", "#8fb8d8", "#d9d9d9", "#7f7f7f", "#f0c987", "#b5523b"]
# The legend of a plot of acceptance rates says whether each run drafted a chain or a tree. A tree's
# rate is called a hit rate, because any of several siblings may match.
_DRAFT_SHAPE_LABELS = {"chain": "chain", "tree": "tree: hit rate", None: "shape unknown"}


@matplotlib.rc_context(STYLE)
def accept_lengths(*summaries: Summary) -> Figure:
    """Plot the share of each run's rounds that emit 1 token, 2 tokens and so on.

    Each argument is a result of `stats`. The mean of a run's bars is its tau, which the legend
    gives.
    """
    figure, axes = new_plot("Accept length", "tokens that a round emits", "share of rounds")
    runs = runs_with(summaries, "accept_length_counts")
    legend = {}
    for index, run in enumerate(runs):
        counts = np.array(run.summary["accept_length_counts"])
        centres, width = grouped_bar_positions(len(counts), index, len(runs))
        # `counts[0]` is for the rounds that emit 1 token, so the bars are shifted by 1.
        bars = axes.bar(centres + 1, counts / counts.sum(), width, color=run.color)
        legend[f"{run.name} (tau {run.summary['tau']:.2f})"] = bars
    use_integer_ticks(axes.xaxis)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def n_alpha(*summaries: Summary) -> Figure:
    """Plot each run's acceptance rate at each level of its tree, with a band for the 95% interval.

    Each argument is a result of `stats`. A run that drafts a chain has a solid line, which is the
    n-alpha of the EAGLE papers. A run that drafts a tree has a dashed line. Its rate is not
    comparable, because any of several siblings may match.
    """
    figure, axes = new_plot("n-alpha", "n: drafted tokens already accepted", "accepted / offered")
    legend = {}
    for run in runs_with(summaries, "n_alpha"):
        rates = np.array(run.summary["n_alpha"], dtype=float)
        if np.isnan(rates).all():  # This run never drafted anything.
            continue
        draft_shape = run.summary["alpha_kind"]
        style = "o-" if draft_shape == "chain" else "s--"
        (line,) = axes.plot(rates, style, color=run.color, markersize=4)
        legend[f"{run.name} ({_DRAFT_SHAPE_LABELS[draft_shape]})"] = line

        intervals = run.summary["intervals"]["n_alpha"] or [None] * len(rates)
        draw_band(axes, range(len(rates)), intervals, run.color)
    axes.set_ylim(0, 1.02)
    use_integer_ticks(axes.xaxis)
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def by_group(*summaries: Summary, metric: str = "tau", group: str = "task") -> Figure:
    """Plot one metric for each group of questions, as a bar for each run with its 95% interval.

    Args:
        *summaries: The results of `stats`, one for each run.
        metric: A statistic that has a confidence interval, such as `tau`, `speedup` or `accuracy`.
        group: How to group the questions: by `task`, by `category` or by `turn`.
    """
    require(
        group in ("task", "category", "turn"),
        f"group must be task, category or turn, not {group!r}",
    )
    _require_single_valued_metric(summaries, metric)
    metric_name = in_words(metric)
    x_label = "turn" if group == "turn" else ""
    figure, axes = new_plot(f"{metric_name.capitalize()} by {group}", x_label, metric_name)

    runs = [run for run in runs_with(summaries, metric) if run.summary[f"per_{group}"]]
    groups_of_runs = [_groups_of_kind(run.summary, group) for run in runs]
    group_names = list(dict.fromkeys(name for by_name in groups_of_runs for name in by_name))
    legend = {}
    for index, (run, by_name) in enumerate(zip(runs, groups_of_runs, strict=True)):
        all_centres, width = grouped_bar_positions(len(group_names), index, len(runs))
        centres = all_centres[[group_names.index(name) for name in by_name]]
        values = np.array([statistics.get(metric) for statistics in by_name.values()], dtype=float)
        legend[run.name] = axes.bar(centres, values, width, color=run.color)

        low, high = interval_ends(
            [statistics["intervals"].get(metric) for statistics in by_name.values()]
        )
        axes.vlines(centres, low, high, "black", linewidth=1)

    if "accuracy" in metric:
        axes.set_xlabel(accuracy_caption([run.summary for run in runs]), wrap=True)
    label_columns(axes, group_names)
    if metric == "tau" or metric.endswith("speedup"):
        axes.axhline(1, **REFERENCE_LINE)  # Plain decoding has a tau and a speedup of 1.
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def time_split(*summaries: Summary) -> Figure:
    """Plot the shares of each run's wall time that go to drafting, verifying and the prefill.

    Each argument is a result of `stats`. The share `other` is mostly sampling and committing.
    """
    figure, axes = new_plot("Where the time goes", "share of wall time")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    segments = {run.name: run.summary["time_shares"] for run in runs_with(summaries, "time_shares")}
    order = ["draft", "verify", "other", "prefill", "encoder"]
    return finish_plot(figure, _draw_stacked_bars(axes, segments, order))


@matplotlib.rc_context(STYLE)
def round_cost(*summaries: Summary) -> Figure:
    """Plot each run's cost of a round as a bar, and its tau as a diamond.

    The cost is in steps of plain decoding, so speculation pays if the diamond lies beyond the end
    of the bar. Each argument is a result of `stats` that has a baseline.
    """
    figure, axes = new_plot("What a round costs and yields", "plain decoding steps")
    runs = {run.name: run.summary for run in runs_with(summaries, "diagnosis")}
    segments = {}
    for name, summary in runs.items():
        cost_by_phase = summary["diagnosis"]["round_steps"]  # This is None if no phase was timed.
        # Without phases, the bar shows the round's whole cost. That equals the break-even tau,
        # because a round breaks even if it emits one token for each plain step that it costs.
        segments[name] = cost_by_phase or {"not split": summary["break_even_tau"]}
    legend = _draw_stacked_bars(axes, segments, ["draft", "verify", "other", "not split"])
    if runs:
        taus = [summary["tau"] for summary in runs.values()]
        (diamonds,) = axes.plot(taus, range(len(taus)), "D", color="black", markeredgecolor="white")
        legend["tau"] = diamonds
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def draft_endings(*summaries: Summary) -> Figure:
    """Plot why each run's rounds accepted no further token, as shares of its rounds.

    Each argument is a result of `stats`. A round ends when the target chooses a token that is not
    in the tree. The legend gives the reasons why that token was missing.
    """
    figure, axes = new_plot("Why rounds end", "share of rounds")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    runs = runs_with(summaries, "draft_endings")
    segments = {run.name: shares(round_endings(run.summary)) for run in runs}
    order = [*ENDING_NAMES.values(), PAUSED]
    return finish_plot(figure, _draw_stacked_bars(axes, segments, order))


@matplotlib.rc_context(STYLE)
def static_tree(paths: Sequence[Sequence[int]]) -> Figure:
    """Draw a static tree, with each node labelled by its rank among its parent's children.

    Args:
        paths: The path of ranks from the root to each node, such as `[[0], [1], [0, 0]]`.
            `Model.tune` returns such a list under `paths`.
    """
    root: tuple[int, ...] = ()
    nodes = sorted({root, *map(tuple, paths)})
    rows = _rows_of_nodes(nodes)
    last_row = rows[nodes[-1]]

    figure, axes = new_plot(f"A static tree of {len(nodes) - 1} nodes, by rank", "level")
    # The height is in inches: a fixed part for the title and the axis, and a part for each row.
    figure.set_figheight(1.2 + 0.25 * last_row)
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": COLORS[0]}
    for path in nodes:
        depth = len(path)
        row = rows[path]
        if path:
            # The edge runs down from the parent to this node's row, and then across to the node.
            parent_row = rows.get(path[:-1], row)
            x = [depth - 1, depth - 1, depth]
            axes.plot(x, [parent_row, row, row], color=COLORS[-1], linewidth=0.8)
        label = str(path[-1]) if path else "root"
        axes.text(depth, row, label, ha="center", va="center", bbox=box)

    axes.set(yticks=[], ylim=(last_row + 0.7, -0.7))
    axes.spines["left"].set_visible(False)
    use_integer_ticks(axes.xaxis)
    return figure


def _rows_of_nodes(depth_first_nodes: Sequence[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    """Return each node's row in the drawing. A parent shares the row of its first child.

    A node is a path of child indices from the root. The nodes must be in depth-first order, as in
    `[(), (0,), (0, 0), (1,)]`, where `()` is the root. Each leaf ends a row.
    """
    parents = {path[:-1] for path in depth_first_nodes if path}
    rows = {}
    next_row = 0
    for path in depth_first_nodes:
        rows[path] = next_row
        is_leaf = path not in parents
        if is_leaf:
            next_row += 1
    return rows


def _require_single_valued_metric(summaries: Sequence[Summary], metric: str) -> None:
    """Refuse a metric that no run has, or that is a list with a value for each tree level."""
    keys = [key for run in runs_with(summaries, "intervals") for key in run.summary["intervals"]]
    allowed = [key for key in dict.fromkeys(keys) if key not in ("n_alpha", "per_position_rate")]
    require(metric in allowed, f"metric must be one of {', '.join(allowed)}, not {metric!r}")


def _groups_of_kind(summary: Summary, kind: str) -> dict[str, Figures]:
    return {name: figures for group_kind, name, figures in groups(summary) if group_kind == kind}


def _draw_stacked_bars(
    axes: Axes, runs: Mapping[str, Mapping[str, float | None]], order: Sequence[str]
) -> dict[str, Any]:
    """Draw a horizontal bar for each run, and return the legend of the bars' segments.

    `runs[run_name][segment_name]` is the length of a segment. `order` lists the segments from left
    to right.
    """
    bar_ends = np.zeros(len(runs))
    legend = {}
    for segment, color in zip(order, _SEGMENT_COLORS, strict=False):
        if not any(segment in segments for segments in runs.values()):
            continue
        lengths = np.array([segments.get(segment) or 0.0 for segments in runs.values()])
        legend[segment] = axes.barh(
            range(len(runs)), lengths, height=0.6, left=bar_ends, color=color
        )
        bar_ends = bar_ends + lengths

    label_rows(axes, list(runs))
    # A wider margin keeps a single bar from filling the plot.
    margin = 0.6 if len(runs) > 1 else 1.1
    axes.set_ylim(len(runs) - 1 + margin, -margin)
    return legend
