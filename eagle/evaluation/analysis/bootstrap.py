"""Confidence intervals, by the percentile bootstrap over questions.

One resample draws as many questions as the run has, with replacement, and adds up their `Totals`,
which hold each question's counts and times. A statistic is computed on each of `RESAMPLES` such
sums, and its interval is the central 95% of the results. Whole questions are drawn, and not rounds,
because the rounds of one answer are correlated. The draws have a fixed seed, so a file always gives
the same intervals.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle.evaluation.analysis.metrics import FIELDS, LIST_FIELDS, Amount, Totals, pool

RESAMPLES = 1000
CONFIDENCE = 0.95
_MAX_DRAWS_AT_ONCE = 2**20  # Drawing the resamples in chunks of this size bounds the memory.


def with_intervals(
    statistics: Callable[..., dict[str, Amount]], runs: Sequence[Sequence[Totals]]
) -> tuple[dict[str, Amount], dict[str, Any]]:
    """Return some statistics and their intervals, each by the statistic's name.

    `runs` holds each run's totals for the same questions, in the same order. `statistics` is called
    with one pooled `Totals` for each run. A single question gives no intervals.
    """
    values = statistics(*map(pool, runs))
    num_questions = len(runs[0])
    resampled = statistics(*resample(*runs)) if num_questions > 1 else {}
    return values, {name: interval(resampled.get(name)) for name in values}


def resample(*runs: Sequence[Totals]) -> list[Totals]:
    """Return each run's pooled totals under every resample of the questions.

    Each argument holds one run's totals, question by question. In the results, every amount is an
    array of shape [RESAMPLES]. All the runs share the same draws, so their differences are paired.
    """
    tables, layouts = _as_tables(runs)
    num_questions = len(runs[0])
    generator = np.random.default_rng(0)
    sums = [np.empty((RESAMPLES, table.shape[1])) for table in tables]
    chunk_size = max(1, _MAX_DRAWS_AT_ONCE // num_questions)
    for start in range(0, RESAMPLES, chunk_size):
        end = min(start + chunk_size, RESAMPLES)
        times_drawn = _draw_questions(generator, end - start, num_questions)
        for table, run_sums in zip(tables, sums, strict=True):
            run_sums[start:end] = times_drawn @ table
    return list(map(_as_totals, sums, layouts))


def leave_each_out(*runs: Sequence[Totals]) -> list[Totals]:
    """Return each run's pooled totals without each of its questions in turn, for the jackknife.

    In the results, every amount is an array of shape [questions].
    """
    tables, layouts = _as_tables(runs)
    return list(map(_as_totals, [table.sum(0) - table for table in tables], layouts))


def interval(values: Amount) -> Any:
    """Return the interval `[low, high]` of a statistic, from its value in each resample.

    `values` is an array [RESAMPLES], or None for an unknown statistic. It may also be a list of
    arrays, such as the acceptance rate at each draft depth. The result is then a list of intervals.

    An interval is None if too many of its values are NaN. That happens at a draft depth that few
    questions reach.
    """
    if isinstance(values, list):
        return [interval(entry) for entry in values]
    if values is None:
        return None

    defined = np.sort(values[np.isfinite(values)])
    tail_size = int(RESAMPLES * (1 - CONFIDENCE) / 2)
    if len(defined) < RESAMPLES - tail_size:
        return None
    return [float(defined[tail_size]), float(defined[-1 - tail_size])]


def _draw_questions(
    generator: np.random.Generator, num_resamples: int, num_questions: int
) -> NDArray[np.float64]:
    """Return how often each resample draws each question, as [num_resamples, num_questions]."""
    drawn = generator.integers(num_questions, size=(num_resamples, num_questions))
    # Giving each resample its own range of numbers lets one call of bincount count them all.
    offsets = num_questions * np.arange(num_resamples)[:, None]
    counts = np.bincount((drawn + offsets).ravel(), minlength=num_resamples * num_questions)
    return counts.reshape(num_resamples, num_questions).astype(float)


def _as_tables(runs: Sequence[Sequence[Totals]]) -> tuple[list[NDArray[np.float64]], list[Totals]]:
    """Flatten each run into a table [questions, columns], so that NumPy can sum its questions.

    Also return each table's layout, which is the run's pooled totals. They show which fields the
    run has, and how long each list of counts is.
    """
    layouts = [pool(run) for run in runs]
    tables = []
    for run, layout in zip(runs, layouts, strict=True):
        tables.append(np.array([_as_row(totals, layout) for totals in run], dtype=float))
    return tables, layouts


def _as_row(totals: Totals, layout: Totals) -> list[float]:
    """Flatten one question's totals into a row of numbers.

    `layout` is the sum over all the questions. It decides which fields get columns and how long
    each list is, so that the rows of all the questions line up.
    """
    row: list[float] = []
    for name in FIELDS:
        template = getattr(layout, name)
        if template is None:
            continue
        value = getattr(totals, name)
        if name in LIST_FIELDS:
            padding = [0] * (len(template) - len(value))
            row += [*value, *padding]
        else:
            row.append(value)
    return row


def _as_totals(sums: NDArray[np.float64], layout: Totals) -> Totals:
    """Turn a table [resamples, columns] back into totals. This is the inverse of `_as_row`."""
    columns = iter(sums.T)
    values: dict[str, Any] = {}
    for name in FIELDS:
        template = getattr(layout, name)
        if template is None:
            values[name] = None
        elif name in LIST_FIELDS:
            values[name] = [next(columns) for _ in template]
        else:
            values[name] = next(columns)
    return Totals(**values)
