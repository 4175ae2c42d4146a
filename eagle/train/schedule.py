"""The learning rate at each step of a run."""

import math
from collections.abc import Callable

from eagle.train.options import Hyperparameters

RateSchedule = Callable[[int], float]  # Steps count from 0.
_WARM_UP_SHARE = 0.02


def warm_up_steps(settings: Hyperparameters, steps: int) -> float:
    return _WARM_UP_SHARE * steps if settings.warmup_steps is None else settings.warmup_steps


def learning_rate(settings: Hyperparameters, step: int, steps: int) -> float:
    left, warm_up = 1 - step / steps, max(1.0, warm_up_steps(settings, steps))
    fall = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}
    return settings.lr * min((step + 1) / warm_up, fall[settings.lr_schedule])
