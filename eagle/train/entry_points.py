"""Training and distillation as Python calls. torch is imported only when one of them runs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle.train.options import DISTILL_SAMPLING, DistillOptions, TrainOptions
from eagle.train.recipes import training_defaults
from eagle.utils.option_files import flat_values, make_options

if TYPE_CHECKING:
    from eagle.models.loaded import Models


def train(**options: Any) -> Path:
    """Run `eagle train`, whose options this takes with underscores. Return the head's folder.

    `head` and `loss` take a name, `module:Name`, or the class or the function itself.
    """
    return train_with(None, options)


def distill(**options: Any) -> Path:
    """Run `eagle distill`, whose options this takes with underscores. Return the written file."""
    return distill_with(None, options)


def train_with(models: "Models | None", given: dict[str, Any]) -> Path:
    """`models` is a loaded target, which replaces the one that the options name."""
    from eagle.train.loop import run_training

    given = dict(given)
    files = (given.pop("recipe", None), given.get("deepspeed_config"))
    defaults = training_defaults(*(file and Path(file) for file in files))
    options = make_options(TrainOptions, flat_values(defaults) | given, "train()", "train")
    options = replace(options, length_is_given="max_length" in given)
    return run_training(replace(options, target=models.options) if models else options, models)


def distill_with(models: "Models | None", given: dict[str, Any]) -> Path:
    from eagle.train.distilling.run import run_distillation

    values = flat_values(DISTILL_SAMPLING) | given
    options = make_options(DistillOptions, values, "distill()", "distill")
    options = replace(options, limit_is_given="max_new_tokens" in given)
    run_distillation(replace(options, target=models.options) if models else options, models)
    return options.output
