"""Training and distillation as Python calls. torch is imported only when one of them runs."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle.errors import require
from eagle.train.options import DISTILL_SAMPLING, DistillOptions, TrainOptions
from eagle.train.recipes import training_defaults
from eagle.utils.option_files import flat_values, make_options

if TYPE_CHECKING:
    from eagle.models.loaded import Models


def train(**options: Any) -> Path:
    """Train a draft head, as `eagle train` does, and return the folder that holds it.

    The keywords are the command's flags, written with underscores. `data` and `output_dir` are
    required. `head` and `loss` each take a built-in name, a plug-in as `"module:Name"`, or the
    class or the function itself. Calling this again with the same options resumes the run.

    ```python
    from eagle.train import train

    folder = train(data="data.jsonl", output_dir="head", head="eagle3", epochs=2)
    ```
    """
    return train_with(models=None, keywords=options)


def distill(**options: Any) -> Path:
    """Let the target write training data, as `eagle distill` does, and return the written file.

    The keywords are the command's flags, written with underscores. `output` is required. Calling
    this again resumes an unfinished file. With a larger `count`, it adds more conversations.

    ```python
    from eagle.train import distill

    data = distill(prompts="chats.jsonl", count=500, output="data.jsonl")
    ```
    """
    return distill_with(models=None, keywords=options)


def train_with(models: "Models | None", keywords: dict[str, Any]) -> Path:
    """Run `train`. If `models` is given, its target replaces the target named in `keywords`."""
    from eagle.train.loop import run_training

    options = train_options(keywords, source="train()")
    if models is not None:
        options = replace(options, target=models.options)
    return run_training(options, models)


def distill_with(models: "Models | None", keywords: dict[str, Any]) -> Path:
    """Run `distill`. If `models` is given, its target replaces the target named in `keywords`."""
    from eagle.train.distilling.run import run_distillation

    options = distill_options(keywords, source="distill()")
    if models is not None:
        options = replace(options, target=models.options)
    run_distillation(options, models)
    return options.output


def train_options(keywords: dict[str, Any], source: str) -> TrainOptions:
    """Return the options that `keywords` give, on top of their recipe. Errors name `source`."""
    keywords = dict(keywords)
    recipe = _as_path(keywords.pop("recipe", None))
    defaults = training_defaults(recipe, _as_path(keywords.get("deepspeed_config")))

    options = make_options(TrainOptions, flat_values(defaults) | keywords, source, command="train")
    return replace(options, length_is_given="max_length" in keywords)


def distill_options(keywords: dict[str, Any], source: str) -> DistillOptions:
    """Return the options of a distillation that `keywords` give. Errors name `source`."""
    values = flat_values(DISTILL_SAMPLING) | keywords
    options = make_options(DistillOptions, values, source, command="distill")
    return replace(options, limit_is_given="max_new_tokens" in keywords)


def _as_path(path: str | Path | None) -> Path | None:
    require(isinstance(path, str | PathLike | None), f"{path!r} is not the path of a file")
    return Path(path) if path else None
