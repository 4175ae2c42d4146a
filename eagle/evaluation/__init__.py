"""Measure speculative decoding: answer question sets, and compute statistics from the answers.

Everything here is built around the answer file, a JSON Lines file that holds one line for each
question, with the raw counts and times of every round.

- `questions` reads the question sets, and `answers` reads the answer files.
- `run` answers questions with a model. `experiments` does so for a grid of methods, and `peers`
  does so with other engines.
- `replay` finds the rounds that another drafter or tree would have taken on a finished answer.
  `tuning` and `doctor` use replays to choose a tree and to find out why a head accepts little.
- `analysis` computes statistics from answer files, and `report` shows them as tables and plots.

The other modules of this folder are the scripts that upstream EAGLE and Spec-Bench have under the
same names. Importing this package does not import torch.
"""

from eagle.evaluation.analysis.accuracy import score
from eagle.evaluation.analysis.difference import difference
from eagle.evaluation.analysis.pooling import pool_seeds
from eagle.evaluation.analysis.summary import stats

__all__ = ["difference", "pool_seeds", "score", "stats"]
