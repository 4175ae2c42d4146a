"""The `eagle replay` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.printing import print_stats
from eagle.cli.running import parse
from eagle.evaluation.replay.options import ReplayOptions
from eagle.evaluation.replay.source import Source


def command(arguments: Sequence[str], program: str) -> None:
    given = parse(ReplayOptions, arguments, program)
    source = Source(given.answers)
    # --stop would add to the recorded stop strings. They are dropped, so that it replaces them.
    sampling = replace(source.sampling, stop=()) if given.sampling.stop else source.sampling
    defaults = ReplayOptions(
        given.answers, given.answer_file, target=source.target, sampling=sampling
    )
    options = parse(ReplayOptions, arguments, program, default=defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.replay.runner import replay_with

    print_stats(replay_with(models_for(source, options.target), source, options))
