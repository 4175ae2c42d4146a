"""The `eagle sweep` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eagle.cli.printing import print_paragraph, print_titled
from eagle.cli.running import parse
from eagle.errors import require
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.report.display import run_names
from eagle.evaluation.report.ranking import leaderboard, rankings
from eagle.evaluation.run.grid import SweepOptions, read_sweep


def command(arguments: Sequence[str], program: str) -> None:
    if not arguments or arguments[0].startswith("-"):
        parse(SweepOptions, arguments, program)  # This prints the help if it was asked for.
    require(arguments and not arguments[0].startswith("-"), "give the sweep's TOML file first")
    defaults, cells = read_sweep(Path(arguments[0]))
    options = parse(SweepOptions, arguments, program, default=defaults)
    questions = read_questions(options.questions)
    from eagle.evaluation.experiments.sweep import Sweep
    from eagle.evaluation.run.ranks import Ranks
    from eagle.models.loaded import Models

    ranks = Ranks()
    options = options.on_device(ranks.device(options.target.device))
    sweep = Sweep(Models(options.target), options, cells)
    if summaries := sweep.run(questions, ranks):
        names = dict(zip((run["file"] for run in summaries), run_names(summaries), strict=True))
        for ranking in rankings(summaries):
            print_titled(replace(leaderboard(ranking, names), notes=ranking.notes))
        print_paragraph(f"wrote {sweep.page}; `eagle stats FILE --base FILE` explains each run")
