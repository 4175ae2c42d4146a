"""Answer question sets, and derive statistics from the answer files. Imports no torch."""

from eagle.evaluation._stats import stats

__all__ = ["stats"]
