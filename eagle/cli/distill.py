"""The `eagle distill` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.running import parse, parse_path
from eagle.train.options import DistillOptions


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(DistillOptions, arguments, program)
    limits = (parse_path(flag, arguments) for flag in ("--max-new-tokens", "--max-new-token"))
    from eagle.train.distilling.run import run_distillation

    if counts := run_distillation(replace(options, limit_is_given=any(limits))):
        summary = f"{options.output} holds {counts.written} conversations"
        if counts.unfinished:
            summary += (
                f", of which {counts.unfinished} ended early and leave "
                f"{counts.unanswered_turns} turns unanswered"
            )
        print(f"{summary}; {counts.skipped} {'was' if counts.skipped == 1 else 'were'} skipped")
