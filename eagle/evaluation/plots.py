"""Plots of the results of `eagle.evaluation.stats`, for notebooks and papers.

Each function takes one or more summaries as separate arguments, and returns a matplotlib `Figure`.
A notebook shows the figure as it is, and `savefig` writes it to a file. A run has the same colour
in every plot that is given the same summaries in the same order. `by_variant` and
`learning_curves` take the results of `pool_seeds` instead.

```python
from eagle.evaluation import plots, stats

runs = [stats(file, "plain.jsonl") for file in ("chain.jsonl", "tree.jsonl")]
plots.n_alpha(*runs).savefig("n-alpha.pdf")
```
"""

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
    by_step,
    calibration,
    over_time,
    rejected_tokens,
    repeats,
)
from eagle.evaluation.report.variant_plots import by_variant, learning_curves

__all__ = [
    "accept_lengths",
    "against",
    "by_context",
    "by_group",
    "by_position",
    "by_step",
    "by_variant",
    "calibration",
    "draft_endings",
    "heat_map",
    "learning_curves",
    "n_alpha",
    "over_time",
    "pareto",
    "rejected_tokens",
    "repeats",
    "round_cost",
    "static_tree",
    "time_split",
]
