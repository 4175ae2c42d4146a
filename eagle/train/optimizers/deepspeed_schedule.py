"""The learning rate of a DeepSpeed config's `scheduler`, which DeepSpeed's own classes compute."""

import inspect
import logging
from typing import Any

from eagle.errors import EagleError, some_of
from eagle.train.options import Hyperparameters
from eagle.train.schedule import RateSchedule, warm_up_steps

# This gives DeepSpeed's class for each value of --lr-schedule.
SCHEDULER_OF_SCHEDULE = {
    "linear": "WarmupDecayLR",
    "cosine": "WarmupCosineLR",
    "constant": "WarmupLR",
}

_log = logging.getLogger(__name__)


def deepspeed_schedule(
    params: dict[str, Any], settings: Hyperparameters, total_steps: int
) -> RateSchedule:
    """Return the schedule that DeepSpeed's scheduler follows with the config's `params`.

    The class, the peak rate and the warm-up come from `settings`. For each of the three, `settings`
    holds the flag's value if a flag was given, and otherwise the config's value.
    """
    # These imports are local because parsing the flags loads this module, and `--help` must not
    # wait for torch.
    import torch
    from deepspeed.runtime import lr_schedules

    class_name = SCHEDULER_OF_SCHEDULE[settings.lr_schedule]
    scheduler_class = getattr(lr_schedules, class_name)
    accepted_names = inspect.signature(scheduler_class).parameters.keys()
    configurable_names = accepted_names - {"optimizer", "last_batch_iteration"}

    configured = {name: value for name, value in params.items() if value != "auto"}
    ignored_names = configured.keys() - configurable_names - {"warmup_max_lr"}
    if ignored_names:
        _log.warning("%s has no use for %s", class_name, some_of(ignored_names))

    values = {
        "total_num_steps": total_steps,
        **configured,
        "warmup_max_lr": settings.lr,
        "warmup_num_steps": max(1, round(warm_up_steps(settings, total_steps))),
    }
    arguments = {name: value for name, value in values.items() if name in configurable_names}

    # A scheduler delivers its rate by writing it into an optimizer, so it is given a dummy one.
    dummy_optimizer = torch.optim.SGD([torch.zeros(1)], settings.lr)
    try:
        scheduler = scheduler_class(dummy_optimizer, **arguments)
        scheduler.step(0)
    except (TypeError, ValueError) as error:
        raise EagleError(f"DeepSpeed refuses the params of {class_name}: {error}") from None

    def learning_rate(step: int) -> float:
        scheduler.step(step)
        return float(dummy_optimizer.param_groups[0]["lr"])

    return learning_rate
