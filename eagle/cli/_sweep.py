"""`eagle sweep`."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from eagle._errors import require
from eagle.cli._printing import print_paragraph, print_table
from eagle.cli._shell import parse
from eagle.evaluation._display import leaderboard, run_names
from eagle.evaluation._grid import SweepOptions, read_sweep
from eagle.evaluation._questions import read_questions
from eagle.evaluation._stats import stats_of

_SHOWN_ANSWERS = 4  # of each run: a sweep has many


def command(arguments: Sequence[str], program: str) -> None:
    if not arguments or arguments[0].startswith("-"):
        parse(SweepOptions, arguments, program)  # for --help
    require(arguments and not arguments[0].startswith("-"), "give the sweep's TOML file first")
    defaults, cells = read_sweep(Path(arguments[0]))
    options = parse(SweepOptions, arguments, program, default=defaults)
    questions = read_questions(options.questions)
    folder = options.output_dir or Path(options.file.stem)
    require(folder.is_dir() or not folder.exists(), f"--output-dir {folder} is a file")
    from eagle.evaluation._ranks import Ranks
    from eagle.evaluation._report import check_output, write_report
    from eagle.evaluation._runner import evaluate
    from eagle.evaluation._sweep import Sweep

    page, ranks = folder / "report.html", Ranks()
    check_output(page)
    sweep = Sweep(options.on_device(ranks.device(options.target.device)), cells, folder)
    deque(evaluate(sweep.runs, questions, ranks), maxlen=0)
    if ranks.rank == 0:
        files, bases = list(sweep.bases), list(sweep.bases.values())
        write_report(files, bases, {}, page, _SHOWN_ANSWERS)
        summaries = stats_of(files, bases, {})
        table = leaderboard(summaries, run_names(summaries))
        print_table(table.header, table.rows)
        print_paragraph(f"wrote {page}; `eagle stats FILE --base FILE` explains each run")
