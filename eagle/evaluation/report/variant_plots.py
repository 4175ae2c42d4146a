"""Plots of variants, each of which is one recipe for training a head, pooled over its seeds."""

from collections.abc import Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from eagle.errors import require
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.canvas import COLORS, STYLE, finish_plot, label_rows, new_plot
from eagle.evaluation.report.drawing import draw_band, use_integer_ticks
from eagle.evaluation.report.formatting import METRIC_NAMES
from eagle.evaluation.report.names import require_variants
from eagle.evaluation.report.variant_tables import variant_name

_CURVE_METRICS = {
    "tau": "held-out tau",
    "accuracy": "held-out accuracy of the first level",
    "loss": "held-out loss",
}


@matplotlib.rc_context(STYLE)
def by_variant(*variants: Summary, metric: str = "tau") -> Figure:
    """Plot each variant's mean and its 95% interval, beside a mark for each of its seeds.

    Args:
        *variants: The results of `pool_seeds`.
        metric: `tau`, `speedup`, `predicted_speedup`, `tokens_per_second` or `accuracy`.
    """
    require_variants(variants)
    metric_name = METRIC_NAMES.get(metric, metric)
    figure, axes = new_plot(f"Each variant's {metric_name}", metric_name)
    shown = [variant for variant in variants if variant.get(metric) is not None]
    colors = _colors(variants)

    legend: dict[str, Any] = {}
    for row, variant in enumerate(shown):
        color = colors[variant["variant"]]
        interval = variant["intervals"][metric]
        if interval:
            axes.plot(interval, [row, row], color=color)
        (mean_mark,) = axes.plot(variant[metric], row, "o", color=color)
        seed_values = [seed[metric] for seed in variant["per_seed"]]
        (seed_marks,) = axes.plot(seed_values, [row] * len(seed_values), "k|", markersize=9)
        legend.setdefault("mean and 95% interval", mean_mark)
        legend.setdefault("one seed", seed_marks)

    label_rows(axes, [variant_name(variant) for variant in shown])
    axes.set_ylim(len(shown) - 0.5, -0.51)
    return finish_plot(figure, legend)


@matplotlib.rc_context(STYLE)
def learning_curves(
    *variants: Summary, against: Literal["steps", "time"] = "steps", metric: str | None = None
) -> Figure:
    """Plot how each variant's heads improved on held-out text while they trained.

    A line is the mean over the seeds, and its band reaches from the lowest seed to the highest. The
    points are training's evaluations, which `--save-every` spaces.

    Args:
        *variants: The results of `pool_seeds`.
        against: `steps`, or the `time` that the steps took, without the evaluations.
        metric: `tau`, `accuracy` or `loss`. The default is `tau` if every training measured it, and
            otherwise `accuracy`. Losses can be compared only if the variants share an objective.
    """
    require_variants(variants)
    require(against in ("steps", "time"), f"against must be steps or time, not {against!r}")
    curves = _curves_by_recipe(variants)
    if metric is None:
        points = [point for by_seed in curves.values() for curve in by_seed for point in curve]
        metric = "tau" if all(point["tau"] for point in points) else "accuracy"
    require(metric in _CURVE_METRICS, f"metric must be tau, accuracy or loss, not {metric!r}")

    x_label = "training steps" if against == "steps" else "minutes of training"
    figure, axes = new_plot(f"Learning against {against}", x_label, _CURVE_METRICS[metric])
    colors = _colors(variants)
    legend = {}
    for name, by_seed in curves.items():
        steps, seconds, values = _at_shared_steps(by_seed, metric)
        if not steps:
            continue
        x = steps if against == "steps" else list(seconds.mean(0) / 60)
        (legend[name],) = axes.plot(x, values.mean(0), marker="o", markersize=3, color=colors[name])
        draw_band(axes, x, list(zip(values.min(0), values.max(0), strict=True)), colors[name])
    if against == "steps":
        use_integer_ticks(axes.xaxis)
    return finish_plot(figure, legend)


def _colors(variants: Sequence[Summary]) -> dict[str, str]:
    """Give each recipe one colour, however many ways it is decoded in."""
    names = dict.fromkeys(variant["variant"] for variant in variants)
    return {name: COLORS[index % len(COLORS)] for index, name in enumerate(names)}


def _curves_by_recipe(variants: Sequence[Summary]) -> dict[str, list[list[dict[str, Any]]]]:
    """Return the curve of each seed that has one. A recipe's decodings all have the same curves."""
    curves = {}
    for variant in variants:
        by_seed = [seed["learning_curve"] for seed in variant["per_seed"] if seed["learning_curve"]]
        if by_seed:
            curves[variant["variant"]] = by_seed
    return curves


def _at_shared_steps(
    curves: Sequence[Sequence[dict[str, Any]]], metric: str
) -> tuple[list[int], Any, Any]:
    """Return the steps at which every curve has `metric`, and the seconds and the values there.

    The last two are arrays [seeds, steps].
    """
    by_step = [
        {point["step"]: point for point in curve if point[metric] is not None} for curve in curves
    ]
    steps = sorted(set.intersection(*map(set, by_step)))
    seconds = np.array([[points[step]["seconds"] for step in steps] for points in by_step])
    values = np.array([[points[step][metric] for step in steps] for points in by_step])
    return steps, seconds, values
