"""Read training options from a recipe and from a DeepSpeed config."""

from dataclasses import replace
from pathlib import Path

from eagle.train.options import TrainOptions
from eagle.utils.option_files import make_options, read_toml


def read_recipe(path: Path) -> TrainOptions:
    return replace(make_options(TrainOptions, read_toml(path), path, "train"), recipe=path)


def training_defaults(recipe: Path | None, deepspeed_config: Path | None) -> TrainOptions:
    """Return the options that flags then override. A DeepSpeed config overrides the recipe."""
    from eagle.train.optimizers.deepspeed_config import with_config  # It needs pydantic.

    defaults = read_recipe(recipe) if recipe else TrainOptions()
    if config := deepspeed_config or defaults.deepspeed_config:
        return replace(defaults, training=with_config(defaults.training, config))
    return defaults
