"""Compute statistics from answer files, without loading a model.

An answer file holds only raw counts and times. Statistics are derived from them in four steps:

1. `counting.py` counts the tokens, rounds and seconds of each turn into a `Totals` object.
   `run_log.py` collects those totals for a whole file.
2. `run_pairs.py` matches a run's turns with the same turns in its baseline, or in another run.
3. `figures.py` adds up the totals of a group of questions. It applies the formulas of `metrics.py`
   to the sums, and gets their confidence intervals from `bootstrap.py`.
4. `summary.py`, `accuracy.py` and `difference.py` put the figures together into the results of
   `stats`, `score` and `difference`. `pooling.py` does so for runs that differ only in their seed.

To add a statistic, give `Totals` a property for it, and list that in `figures.py`.
"""
