"""Plots of acceptance along the text, by token, and against the drafter's confidence."""

from collections import Counter
from collections.abc import Hashable, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from eagle.errors import require
from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.breakdown_tables import span_label, token_label
from eagle.evaluation.report.canvas import (
    REFERENCE_LINE,
    STYLE,
    finish_plot,
    label_columns,
    label_rows,
    new_plot,
)
from eagle.evaluation.report.drawing import (
    PlottedRun,
    accuracy_caption,
    draw_band,
    grouped_bar_positions,
    plotted_runs,
    runs_with,
    use_integer_ticks,
)
from eagle.evaluation.report.formatting import in_words

_NUM_SHOWN_TOKENS = 12


def by_context(*summaries: Summary) -> Figure:
    """Plot each run's tau against the length of the text so far, including the prompt.

    Each argument is a result of `stats(file, by="context")`. The bands are 95% intervals.
    """
    return _tau_by_span(summaries, "context", "tokens of context")


def by_position(*summaries: Summary) -> Figure:
    """Plot each run's tau against the position in the answer.

    Each argument is a result of `stats(file, by="position")`. The bands are 95% intervals.
    """
    return _tau_by_span(summaries, "position", "tokens of the answer so far")


@matplotlib.rc_context(STYLE)
def over_time(*summaries: Summary) -> Figure:
    """Plot tau against the number of questions answered, for drafters that learn as they run.

    Each argument is a result of `stats`. A run whose drafter does not learn is left out.
    """
    figure, axes = new_plot("Tau over time", "questions answered", "tau")
    legend = {}
    for run in runs_with(summaries, "over_time"):
        stretches = run.summary["over_time"]
        midpoints = [(stretch["start"] + stretch["end"]) / 2 for stretch in stretches]
        legend[run.name] = _draw_tau(axes, midpoints, stretches, run.color)
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def by_step(*summaries: Summary) -> Figure:
    """Plot tau against the training step, for the rollouts of reinforcement learning.

    Each argument is a result of `stats`. A file that holds no rollouts is left out.
    """
    figure, axes = new_plot("Tau by training step", "training step", "tau")
    legend = {}
    for run in runs_with(summaries, "per_step"):
        stretches = run.summary["per_step"]
        midpoints = [(stretch["step"] + stretch["last_step"]) / 2 for stretch in stretches]
        legend[run.name] = _draw_tau(axes, midpoints, stretches, run.color)
    use_integer_ticks(axes.xaxis)
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def rejected_tokens(*summaries: Summary) -> Figure:
    """Plot the tokens that the drafters missed most often, with a bar for each run.

    Each argument is a result of `stats(file, by="token")`.
    """
    figure, axes = new_plot("The most rejected tokens", "rounds that ended at the token")
    runs = _runs_with_breakdown(summaries, "all_rejected", by="token")

    # Token ids are comparable only within one target. With several targets, tokens are matched by
    # their text.
    has_one_target = len({run.summary["target_fingerprint"] for run in runs}) == 1
    labels: dict[Hashable, str] = {}
    rejections = {run.name: Counter[Hashable]() for run in runs}
    for run in runs:
        for token in run.summary["all_rejected"]:
            key = token["token_id"] if has_one_target else token_label(token)
            labels.setdefault(key, token_label(token))
            rejections[run.name][key] += token["rejected"]

    rejections_in_all_runs = sum(rejections.values(), Counter())
    shown_keys = [key for key, _ in rejections_in_all_runs.most_common(_NUM_SHOWN_TOKENS)]
    legend = {}
    for index, run in enumerate(runs):
        centres, width = grouped_bar_positions(len(shown_keys), index, len(runs))
        counts = [rejections[run.name][key] for key in shown_keys]
        legend[run.name] = axes.barh(centres, counts, width, color=run.color)

    label_rows(axes, [labels[key] for key in shown_keys])
    use_integer_ticks(axes.xaxis)
    axes.invert_yaxis()
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def calibration(*summaries: Summary) -> Figure:
    """Plot how often drafts are accepted against the probability that the drafter gave them.

    A calibrated drafter lies on the dotted diagonal. Each argument is a result of
    `stats(file, by="confidence")`, for a run that was made with `--trace-trees`.
    """
    figure, axes = new_plot("Calibration", "draft probability", "share that was accepted")
    legend = {}
    for run in _runs_with_breakdown(summaries, "calibration", by="confidence"):
        bins = run.summary["calibration"]
        probabilities = [row["probability"] for row in bins]
        accepted_shares = [row["accepted"] for row in bins]
        (line,) = axes.plot(probabilities, accepted_shares, "o-", color=run.color, markersize=4)
        caveat = " (already calibrated)" if run.summary["already_calibrated"] else ""
        legend[run.name + caveat] = line
    if legend:
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def repeats(*summaries: Summary, metric: str = "tau") -> Figure:
    """Plot a metric's mean and standard deviation over the repeats of each method.

    Args:
        *summaries: The results of `stats(file, by="choice")`, for runs with several choices. If
            a summary has `over_seeds`, as a report's summaries do, its seeds are the repeats.
        metric: `tau`, `accuracy`, `speedup` or `tokens_per_second`.
    """
    figure, axes = new_plot(f"Mean and deviation of {in_words(metric)}", y_label=metric)
    legend = {}
    plotted_spreads: list[Figures] = []
    for run in plotted_runs(summaries):
        repeated = "seeds" if "over_seeds" in run.summary else "choices"
        spread = run.summary.get(f"over_{repeated}", {})
        # Runs that differ only in their seed all hold the same `over_seeds`, so it is plotted only
        # once.
        if spread.get("count", 0) < 2 or metric not in spread or spread in plotted_spreads:
            continue
        plotted_spreads.append(spread)
        legend[f"{run.name} ({spread['count']} {repeated})"] = axes.errorbar(
            x=len(plotted_spreads),
            y=spread[metric]["mean"],
            yerr=spread[metric]["deviation"],
            fmt="o",
            color=run.color,
            capsize=4,
        )
    if metric == "accuracy":
        axes.set_xlabel(accuracy_caption(summaries), wrap=True)
    axes.set(xticks=[], xlim=(0, len(plotted_spreads) + 1))
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def _tau_by_span(summaries: Sequence[Summary], axis: str, x_label: str) -> Figure:
    """Plot tau for each span of token counts, such as 16-31. `axis` is "context" or "position".

    The spans are drawn evenly spaced, whatever their lengths.
    """
    figure, axes = new_plot(f"Tau by {axis}", x_label, "tau")
    key = f"per_{axis}"
    runs = _runs_with_breakdown(summaries, key, by=axis)
    label_of_start = {span["start"]: span_label(span) for run in runs for span in run.summary[key]}
    starts = sorted(label_of_start)

    legend = {}
    for run in runs:
        spans = run.summary[key]
        positions = [starts.index(span["start"]) for span in spans]
        legend[run.name] = _draw_tau(axes, positions, spans, run.color)
    label_columns(axes, [label_of_start[start] for start in starts])
    return finish_plot(figure, legend)


def _draw_tau(axes: Axes, x: Sequence[float], groups: Sequence[Figures], color: str) -> Line2D:
    """Draw a line of taus at the positions `x`, and shade each tau's confidence interval.

    Each item of `groups` holds the statistics for one point, such as one range of text lengths.
    """
    draw_band(axes, x, [group["intervals"]["tau"] for group in groups], color)
    taus = np.array([group["tau"] for group in groups], dtype=float)
    (line,) = axes.plot(x, taus, "o-", color=color, markersize=4)
    return line


def _runs_with_breakdown(summaries: Sequence[Summary], key: str, by: str) -> list[PlottedRun]:
    """Return the runs that have data under `key`. Refuse summaries that were made without `by`."""
    runs = runs_with(summaries, key)
    require(all(key in summary for summary in summaries), f"this plot needs stats(file, by={by!r})")
    return runs
