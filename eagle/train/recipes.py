"""Read training options from files: a TOML recipe, and a DeepSpeed config."""

from dataclasses import replace
from pathlib import Path

from eagle.train.optimizers.deepspeed_config import with_config
from eagle.train.options import TrainOptions
from eagle.utils.option_files import make_options, read_toml


def read_recipe(path: Path) -> TrainOptions:
    """Return the options in a TOML file, whose keys are the names of `eagle train`'s flags."""
    options = make_options(TrainOptions, read_toml(path), source=path, command="train")
    return replace(options, recipe=path)


def training_defaults(recipe: Path | None, deepspeed_config: Path | None) -> TrainOptions:
    """Return the options from a recipe and a DeepSpeed config, before any flags are applied.

    Where both files set an option, the DeepSpeed config wins.
    """
    defaults = read_recipe(recipe) if recipe else TrainOptions()
    if deepspeed_config is None:
        deepspeed_config = defaults.deepspeed_config  # The recipe may name one itself.
    if deepspeed_config is None:
        return defaults
    return replace(defaults, training=with_config(defaults.training, deepspeed_config))
