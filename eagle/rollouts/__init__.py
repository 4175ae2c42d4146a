"""Rollouts for reinforcement learning, as a drop-in for TRL's `GRPOTrainer`.

A rollout is one sampled answer of the policy that is being trained. Sampling here is a function of
a seed and a position, whatever was drafted. So an RL run has the same rollouts, and therefore the
same weights, with speculation and without it.

- `trl.py` is the function that TRL calls at each step. Read it first.
- `trainer_settings.py` reads the trainer's sampling options and its weights.
- `rollout_log.py` writes the rollouts to an answer file.

docs/how-to/rollouts.md shows how to use them.
"""

from eagle.rollouts.trl import TrlRollouts

__all__ = ["TrlRollouts"]
