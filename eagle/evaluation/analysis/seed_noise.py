"""Confidence intervals that cover both the luck of training and the luck of the questions.

The data is a table [seeds, questions], in which the head of every seed has answered every question.
An entry is modelled as the true value, plus an effect of its seed, an effect of its question and a
residual. With S seeds and Q questions, the variance of the table's mean is

    (seed variance + residual variance / Q) / S  +  question variance / Q

The first part is estimated from the spread of the seeds' means, and the second from the spread of
the questions' means. The interval is Student's, with Satterthwaite's degrees of freedom.

A bootstrap over the seeds would not do. Resampling three values underestimates their spread, and
cannot know how uncertain that spread is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle.evaluation.analysis.bootstrap import CONFIDENCE

Table = NDArray[np.float64]  # [seeds, questions]

# A few seeds often agree by chance. Satterthwaite's formula then concludes that the seeds hardly
# matter, and an interval from two seeds covers the truth in only 88% of trials. So the formula is
# given an upper bound on the seeds' variance, which holds with this confidence.
_CONFIDENCE_OF_SEED_BOUND = 0.75


class _Variance(NamedTuple):
    """One part of the variance of a mean."""

    value: float
    degrees_of_freedom: int


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds and questions, and how uncertain it is."""

    mean: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def interval(self) -> list[float]:
        """The 95% confidence interval, as `[low, high]`."""
        from scipy.special import stdtrit  # scipy is slow to import, and few commands need it.

        quantile = float(stdtrit(self.degrees_of_freedom, (1 + CONFIDENCE) / 2))
        margin = quantile * self.standard_error
        return [self.mean - margin, self.mean + margin]

    @property
    def p_value(self) -> float:
        """The chance of a mean at least this far from 0, if the true value is 0."""
        from scipy.special import stdtr

        if self.standard_error == 0:
            return float(self.mean == 0)
        t_statistic = abs(self.mean) / self.standard_error
        return 2 * float(stdtr(self.degrees_of_freedom, -t_statistic))


def estimate_mean(table: Table) -> Estimate:
    """Estimate the true mean of `table`. With a single seed, only the questions are covered."""
    return _estimate_sum([table])


def estimate_difference(first: Table, second: Table, *, same_seeds: bool) -> Estimate:
    """Estimate the true mean of `first` minus that of `second`, on the same questions.

    With `same_seeds`, the rows of the two tables are paired too, so whatever a seed does to both
    variants cancels.
    """
    if same_seeds:
        return _estimate_sum([first - second])
    return _estimate_sum([first, -second])


def significant_by_holm(p_values: Sequence[float]) -> list[bool]:
    """Say which of several comparisons show a difference, by Holm's method.

    If no true difference exists, the chance that any comparison is called significant is at most
    5%, however many there are.
    """
    is_significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] >= (1 - CONFIDENCE) / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant


def _estimate_sum(tables: Sequence[Table]) -> Estimate:
    """Estimate the sum of the means of tables that share their questions, but not their seeds."""
    question_means = np.sum([table.mean(0) for table in tables], axis=0)
    num_questions = len(question_means)

    of_seeds = []
    of_questions = question_means.var(ddof=1) / num_questions
    for table in tables:
        num_seeds = len(table)
        if num_seeds > 1:
            of_seeds.append(_Variance(table.mean(1).var(ddof=1) / num_seeds, num_seeds - 1))
            # Both spreads include the residuals, which must be counted only once.
            of_questions -= _residual_variance(table) / table.size
    questions = _Variance(max(0.0, of_questions), num_questions - 1)

    variance = questions.value + sum(part.value for part in of_seeds)
    degrees_of_freedom = _satterthwaite([questions, *map(_upper_bound, of_seeds)])
    return Estimate(float(question_means.mean()), math.sqrt(variance), degrees_of_freedom)


def _residual_variance(table: Table) -> float:
    """Return the variance that neither an entry's seed nor its question explains."""
    num_seeds, num_questions = table.shape
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return float(np.square(residuals).sum()) / ((num_seeds - 1) * (num_questions - 1))


def _upper_bound(variance: _Variance) -> _Variance:
    from scipy.special import chdtri

    chi_squared = float(chdtri(variance.degrees_of_freedom, _CONFIDENCE_OF_SEED_BOUND))
    return variance._replace(value=variance.value * variance.degrees_of_freedom / chi_squared)


def _satterthwaite(parts: Sequence[_Variance]) -> float:
    """Return the degrees of freedom of a sum of independent estimates of variance."""
    uncertainty = sum(part.value**2 / part.degrees_of_freedom for part in parts)
    if uncertainty == 0:
        return 1.0  # The interval has no width, so any number will do.
    return float(sum(part.value for part in parts) ** 2 / uncertainty)
