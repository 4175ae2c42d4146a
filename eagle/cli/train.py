"""The `eagle train` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.parser import Parser, is_given, peek_path
from eagle.cli.running import announce
from eagle.train.options import TrainOptions
from eagle.train.recipes import training_defaults

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    TrainOptions,
    common=(
        "data output_dir base_model_path head init_from recipe epochs max_steps lr batch_size "
        "device"
    ),
)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse_training(arguments, program)
    activity = "planning the training of" if options.plan else "training"
    announce(program, f"{activity} a head for {options.target.base_model_path}")
    from eagle.train.loop import run_training

    run_training(options)


def parse_training(
    arguments: Sequence[str], program: str, parser: Parser[TrainOptions] = PARSER
) -> TrainOptions:
    """Parse the options of training. A recipe and a DeepSpeed config give the flags' defaults."""
    recipe = peek_path("--recipe", arguments)
    deepspeed_config = peek_path("--deepspeed-config", arguments)
    options = parser.parse(arguments, program, training_defaults(recipe, deepspeed_config))
    return replace(options, length_is_given=is_given("--max-length", arguments))
