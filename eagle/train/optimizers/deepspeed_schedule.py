"""The learning rate of a DeepSpeed config's `scheduler`, which DeepSpeed's own classes compute."""

import inspect
import logging
from typing import Any

from eagle.errors import EagleError, some_of
from eagle.train.options import Hyperparameters
from eagle.train.schedule import RateSchedule, warm_up_steps

SCHEDULERS = {"linear": "WarmupDecayLR", "cosine": "WarmupCosineLR", "constant": "WarmupLR"}


def deepspeed_schedule(
    params: dict[str, Any], settings: Hyperparameters, steps: int
) -> RateSchedule:
    """`settings` already hold the config's peak rate, warm-up and shape, or the flags' values."""
    import torch
    from deepspeed.runtime import lr_schedules

    name = SCHEDULERS[settings.lr_schedule]
    kind = getattr(lr_schedules, name)
    given = {key: value for key, value in params.items() if value != "auto"}
    values = {"total_num_steps": steps} | given
    values |= {"warmup_max_lr": settings.lr}
    values |= {"warmup_num_steps": max(1, round(warm_up_steps(settings, steps)))}
    known = inspect.signature(kind).parameters.keys() - {"optimizer", "last_batch_iteration"}
    if unread := given.keys() - known - {"warmup_max_lr"}:
        logging.getLogger(__name__).warning("%s has no use for %s", name, some_of(unread))
    optimizer = torch.optim.SGD([torch.zeros(1)], settings.lr)
    try:
        scheduler = kind(optimizer, **{key: values[key] for key in values.keys() & known})
        scheduler.step(0)
    except (TypeError, ValueError) as error:
        raise EagleError(f"DeepSpeed refuses the params of {name}: {error}") from None

    def rate(step: int) -> float:
        scheduler.step(step)
        return float(optimizer.param_groups[0]["lr"])

    return rate
