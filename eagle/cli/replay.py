"""The `eagle replay` command."""

from collections.abc import Sequence
from dataclasses import replace

from eagle.cli.parser import Parser
from eagle.cli.printing import print_stats
from eagle.cli.running import announce
from eagle.evaluation.replay.options import ReplayOptions
from eagle.evaluation.replay.source import Source

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    ReplayOptions, common="answer_file ea_model_path drafter tree levels nodes width predict"
)


def command(arguments: Sequence[str], program: str) -> None:
    # The flags are parsed twice. The first pass finds `answers`, the file to replay. That
    # file's target and sampling options become the defaults of the second pass.
    first_pass = PARSER.parse(arguments, program)
    announce(program, f"replaying the answers in {first_pass.answers}")
    source = Source(first_pass.answers)

    sampling = source.sampling
    if first_pass.sampling.stop:
        # The parser would append each --stop to the file's stop strings. The flag should replace
        # those strings, so they are left out of the defaults.
        sampling = replace(sampling, stop=())
    defaults = ReplayOptions(
        answers=first_pass.answers,
        answer_file=first_pass.answer_file,  # This is the file to write.
        target=source.target,
        sampling=sampling,
    )
    options = PARSER.parse(arguments, program, defaults)
    from eagle.evaluation.replay.recording import models_for
    from eagle.evaluation.replay.runner import replay_with

    models = models_for(source, options.target, options.host)
    print_stats(replay_with(models, source, options))
