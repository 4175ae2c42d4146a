"""`eagle train`."""

from collections.abc import Sequence

from eagle.cli._shell import parse
from eagle.train._options import TrainOptions, read_recipe


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(TrainOptions, arguments, program)
    if options.recipe:
        options = parse(TrainOptions, arguments, program, default=read_recipe(options.recipe))
    from eagle.train._run import train

    train(options)
