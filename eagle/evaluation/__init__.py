"""Answer question sets, and compute statistics from answer files. This does not import torch."""

from eagle.evaluation.analysis.accuracy import score
from eagle.evaluation.analysis.difference import difference
from eagle.evaluation.analysis.summary import stats

__all__ = ["difference", "score", "stats"]
