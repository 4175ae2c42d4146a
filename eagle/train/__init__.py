"""Train draft heads, and let a target write their training data.

A head learns to imitate its target on a fixed text. The target reads each conversation once, and
gives its hidden states, which are called features. From those features the head drafts several
levels at every position, and each level is trained towards the target's own distribution there.

To change what is learnt, start with `objective.py` and `losses.py`. A run passes through:

1. `setup.py`, which chooses the head and reads the conversations with `data/`.
2. `checks/`, which looks for faults that would waste the run.
3. `loop.py`, which takes steps with `trainer.py` and `optimizers/`, and writes checkpoints.
4. `best_head.py`, which keeps the head that has the highest acceptance on held-out text.

`distilling/` is `eagle distill`, `sweeping/` trains the heads of `eagle sweep`, and `adapting/`
trains a head while it is in use.
"""

from eagle.train.entry_points import distill, train

__all__ = ["distill", "train"]
