"""The `eagle report` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph
from eagle.cli.running import announce
from eagle.cli.stats import FileOptions
from eagle.errors import some_of
from eagle.evaluation.questions.reader import look_up_questions
from eagle.options import check_range


@dataclass(frozen=True)
class ReportOptions(FileOptions):
    """Write one self-contained HTML page that compares runs and shows their rounds.

    Example:
      eagle report eagle.jsonl --base baseline.jsonl --output report.html
    """

    output: Annotated[Path, arg(aliases=["-o"])] = Path("report.html")
    """The page to write. An existing file is overwritten only if it is an earlier report."""
    max_answers: int = 12
    """Show this many answers of each run. The figures always cover all the answers."""


# `common` names the most used options, which --help lists first.
PARSER = Parser(ReportOptions, common="output base")


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    check_range(options, "max_answers", low=0)
    announce(program, f"drawing a report on {some_of(options.files)}")
    from eagle.evaluation.report.page import write_report

    questions_by_id = look_up_questions(options.bench_name, options.question_file)
    baseline_files = options.bases
    write_report(
        options.files,
        baseline_files,
        questions_by_id,
        options.output,
        options.max_answers,
        options.scorer,
    )
    print_paragraph(f"wrote {options.output}")
