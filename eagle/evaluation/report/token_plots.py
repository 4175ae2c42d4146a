"""Plots of acceptance along the text, by token, and against the drafter's confidence."""

from collections import Counter
from collections.abc import Hashable, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from eagle.errors import require
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.breakdown_tables import span_label, token_label
from eagle.evaluation.report.canvas import STYLE, finish, label_columns, label_rows, start
from eagle.evaluation.report.display import accuracy_caption
from eagle.evaluation.report.plots import beside, bounds_of, runs_with

_SHOWN_TOKENS = 12


def by_context(*summaries: Summary) -> Figure:
    """Plot tau against the length of the text. The summaries need `by="context"`."""
    return _by_span(summaries, "context", "tokens of context")


def by_position(*summaries: Summary) -> Figure:
    """Plot tau against the position in the answer. The summaries need `by="position"`."""
    return _by_span(summaries, "position", "tokens of the answer so far")


@matplotlib.rc_context(STYLE)
def over_time(*summaries: Summary) -> Figure:
    """Plot tau against the number of questions that a run that learns has answered."""
    figure, axes = start("Tau over time", "questions answered", "tau")
    lines = {}
    for name, color, run in runs_with(summaries, "over_time"):
        at = [(each["start"] + each["end"]) / 2 for each in run["over_time"]]
        lines[name] = _band(axes, at, run["over_time"], color)
    return finish(figure, lines)


@matplotlib.rc_context(STYLE)
def rejected_tokens(*summaries: Summary) -> Figure:
    """Plot the tokens at which most rounds ended. The summaries need `by="token"`."""
    figure, axes = start("The most rejected tokens", "rounds that ended at the token", "")
    runs = _runs(summaries, "all_rejected", "token")
    # An id means the same token only under one target. Between targets, the text identifies it.
    is_one_target = len({run["target_fingerprint"] for *_, run in runs}) == 1
    labels: dict[Hashable, str] = {}
    rejections = {name: Counter[Hashable]() for name, *_ in runs}
    for name, _, run in runs:
        for token in run["all_rejected"]:
            key = token["token_id"] if is_one_target else token_label(token)
            labels.setdefault(key, token_label(token))
            rejections[name][key] += token["rejected"]
    in_all_runs = sum(rejections.values(), Counter())
    shown = [key for key, _ in in_all_runs.most_common(_SHOWN_TOKENS)]
    bars = {}
    for place, (name, color, _) in enumerate(runs):
        at, width = beside(len(shown), place, len(runs))
        bars[name] = axes.barh(at, [rejections[name][key] for key in shown], width, color=color)
    label_rows(axes, [labels[key] for key in shown])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.invert_yaxis()
    return finish(figure, bars)


@matplotlib.rc_context(STYLE)
def calibration(*summaries: Summary) -> Figure:
    """Plot how often drafts of each probability are accepted. It needs `by="confidence"`."""
    figure, axes = start("Calibration", "draft probability", "share that was accepted")
    lines = {}
    for name, color, run in _runs(summaries, "calibration", "confidence"):
        points = ([each[key] for each in run["calibration"]] for key in ("probability", "accepted"))
        label = f"{name} (already calibrated)" if run["already_calibrated"] else name
        (lines[label],) = axes.plot(*points, "o-", color=color, markersize=4)
    if lines:
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.6, linestyle=":")
    return finish(figure, lines)


@matplotlib.rc_context(STYLE)
def repeats(*summaries: Summary, metric: str = "tau") -> Figure:
    """Plot a metric's mean and deviation over seeds, or with `by="choice"` over choices."""
    figure, axes = start(f"Mean and deviation of {metric.replace('_', ' ')}", "", metric)
    marks, seen = {}, list[Summary]()
    for name, color, run in runs_with(summaries, "file"):
        over = "seeds" if "over_seeds" in run else "choices"
        spread = run.get(f"over_{over}", {})
        if spread.get("count", 0) > 1 and metric in spread and spread not in seen:
            seen.append(spread)
            marks[f"{name} ({spread['count']} {over})"] = axes.errorbar(
                len(seen),
                spread[metric]["mean"],
                spread[metric]["deviation"],
                fmt="o",
                color=color,
                capsize=4,
            )
    if metric == "accuracy":
        axes.set_xlabel(accuracy_caption(summaries), wrap=True)
    axes.set(xticks=[], xlim=(0, len(seen) + 1))
    return finish(figure, marks)


@matplotlib.rc_context(STYLE)
def _by_span(summaries: tuple[Summary, ...], axis: str, label: str) -> Figure:
    figure, axes = start(f"Tau by {axis}", label, "tau")
    runs, lines = _runs(summaries, f"per_{axis}", axis), {}
    spans = {each["start"]: span_label(each) for *_, run in runs for each in run[f"per_{axis}"]}
    starts = sorted(spans)
    for name, color, run in runs:
        own = run[f"per_{axis}"]
        lines[name] = _band(axes, [starts.index(each["start"]) for each in own], own, color)
    label_columns(axes, [spans[first] for first in starts])
    return finish(figure, lines)


def _band(axes: Axes, at: Sequence[float], groups: Sequence[Summary], color: str) -> Line2D:
    low, high = bounds_of([each["intervals"]["tau"] for each in groups])
    axes.fill_between(at, low, high, color=color, alpha=0.15, linewidth=0)
    taus = np.array([each["tau"] for each in groups], float)
    return axes.plot(at, taus, "o-", color=color, markersize=4)[0]


def _runs(summaries: tuple[Summary, ...], key: str, by: str) -> list[tuple[str, str, Summary]]:
    runs = runs_with(summaries, key)
    require(all(key in each for each in summaries), f"this plot needs stats(file, by={by!r})")
    return runs
