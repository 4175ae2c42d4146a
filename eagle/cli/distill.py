"""The `eagle distill` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.parser import Parser, is_given
from eagle.cli.running import announce
from eagle.train.options import DistillOptions

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    DistillOptions,
    common="output prompts count base_model_path max_new_tokens temperature batch_size server",
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    limit_flags = ("--max-new-tokens", "--max-new-token")  # The second is an alias of the first.
    limit_is_given = any(is_given(flag, arguments) for flag in limit_flags)
    announce(program, f"writing conversations to {options.output}")
    from eagle.train.distilling.run import run_distillation

    counts = run_distillation(replace(options, limit_is_given=limit_is_given))
    if not counts:
        return  # Under torchrun, only rank 0 gets the counts and prints the summary.

    summary = f"{options.output} holds {counts.written} conversations"
    if counts.unfinished:
        summary += (
            f", of which {counts.unfinished} ended early and leave "
            f"{counts.unanswered_turns} turns unanswered"
        )
    verb = "was" if counts.skipped == 1 else "were"
    print(f"{summary}; {counts.skipped} {verb} skipped")
