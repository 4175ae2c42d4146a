"""The learning rate at each step of a run: a linear warm-up, and then the --lr-schedule."""

import math
from collections.abc import Callable

from eagle.train.options import Hyperparameters

# A schedule takes the number of a step, counting from 0, and returns its learning rate.
RateSchedule = Callable[[int], float]

_DEFAULT_WARM_UP_SHARE = 0.02


def warm_up_steps(settings: Hyperparameters, total_steps: int) -> float:
    """Return the length of the warm-up, which need not be a whole number of steps."""
    if settings.warmup_steps is None:
        return _DEFAULT_WARM_UP_SHARE * total_steps
    return settings.warmup_steps


def learning_rate(settings: Hyperparameters, step: int, total_steps: int) -> float:
    """Return a step's learning rate, which is the lower of the warm-up and the decay curves."""
    rising = (step + 1) / max(1.0, warm_up_steps(settings, total_steps))

    share_left = 1 - step / total_steps
    if settings.lr_schedule == "linear":
        falling = share_left
    elif settings.lr_schedule == "cosine":
        falling = (1 - math.cos(math.pi * share_left)) / 2
    else:
        falling = 1.0

    return settings.lr * min(rising, falling)
