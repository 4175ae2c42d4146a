"""The `eagle sweep` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_titled
from eagle.cli.running import announce
from eagle.errors import EagleError
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.report.names import run_names
from eagle.evaluation.report.ranking import leaderboard, rankings
from eagle.evaluation.run.grid import SweepOptions, read_sweep

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    SweepOptions, common="output_dir replay base_model_path ea_model_path bench_name question_end"
)


def command(arguments: Sequence[str], program: str) -> None:
    # The TOML file must be the first argument. It is read before the flags, because it holds their
    # defaults.
    if not arguments or arguments[0].startswith("-"):
        PARSER.parse(arguments, program)  # This prints the help if it was asked for.
        raise EagleError("give the sweep's TOML file first")
    defaults, cells = read_sweep(Path(arguments[0]))
    options = PARSER.parse(arguments, program, defaults)
    announce(program, f"running the grid in {options.file} on {options.target.base_model_path}")
    questions = read_questions(options.questions)
    from eagle.evaluation.experiments.sweep import Sweep
    from eagle.evaluation.run.ranks import Ranks
    from eagle.models.loaded import Models

    ranks = Ranks()
    options = options.on_device(ranks.device(options.target.device))
    sweep = Sweep(Models(options.target, host=options.host), options, cells)
    summaries = sweep.run(questions, ranks)
    if summaries:
        _print_leaderboards(summaries)
        print_paragraph(f"wrote {sweep.page}; `eagle stats FILE --base FILE` explains each run")


def _print_leaderboards(summaries: Sequence[Summary]) -> None:
    files = [summary["file"] for summary in summaries]
    names_by_file = dict(zip(files, run_names(summaries), strict=True))
    for ranking in rankings(summaries):
        table = leaderboard(ranking, names_by_file)
        print_titled(replace(table, notes=ranking.notes))
