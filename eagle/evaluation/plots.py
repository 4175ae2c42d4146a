"""Plots of the results of `eagle.evaluation.stats`. Each takes one summary, or several."""

from eagle.evaluation.report.grid_plots import against, heat_map, pareto
from eagle.evaluation.report.plots import (
    accept_lengths,
    by_group,
    draft_endings,
    n_alpha,
    round_cost,
    static_tree,
    time_split,
)
from eagle.evaluation.report.token_plots import (
    by_context,
    by_position,
    calibration,
    over_time,
    rejected_tokens,
    repeats,
)

__all__ = [
    "accept_lengths",
    "against",
    "by_context",
    "by_group",
    "by_position",
    "calibration",
    "draft_endings",
    "heat_map",
    "n_alpha",
    "over_time",
    "pareto",
    "rejected_tokens",
    "repeats",
    "round_cost",
    "static_tree",
    "time_split",
]
