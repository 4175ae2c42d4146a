"""The `eagle train` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.running import parse, parse_path
from eagle.train.options import TrainOptions
from eagle.train.recipes import training_defaults


def command(arguments: Sequence[str], program: str) -> None:
    options = parse_training(arguments, program)
    from eagle.train.loop import run_training

    run_training(options)


def parse_training(
    arguments: Sequence[str], program: str, description: str | None = None
) -> TrainOptions:
    files = (parse_path(flag, arguments) for flag in ("--recipe", "--deepspeed-config"))
    options = parse(TrainOptions, arguments, program, training_defaults(*files), description)
    return replace(options, length_is_given=parse_path("--max-length", arguments) is not None)
