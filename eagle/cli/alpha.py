"""Upstream EAGLE's `alpha` script, which prints the acceptance rate at each level."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_remarks, print_table
from eagle.cli.running import announce
from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import stats
from eagle.evaluation.report.formatting import format_with_interval
from eagle.evaluation.report.summary_tables import levels_table


@dataclass(frozen=True)
class AlphaOptions:
    """Print the acceptance rate at each level, pooled over all the turns of each file.

    Example:
      python -m eagle.evaluation.alpha answers.jsonl
    """

    files: Positional[tuple[Path, ...]] = ()
    """The answer files, from this project or from upstream's gen_ea_alpha scripts."""
    file_path: tuple[Path, ...] = ()
    """Another way to give the answer files, as the `speed` script takes them."""


PARSER = Parser(AlphaOptions)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    files = options.files + options.file_path
    require(files, "give at least one answer file")
    announce(program, f"reading {some_of(files)}")
    summaries = [stats(file) for file in files]

    for summary in summaries:
        require(
            summary["n_alpha"], f"{summary['file']} holds no alpha counts; gen_ea_alpha logs them"
        )
        tau = format_with_interval(summary["tau"], summary["intervals"]["tau"], 3)
        print_paragraph(f"{summary['file']}: tau {tau}, the target's own token included")
        table = levels_table(summary)
        print_table(table.header, table.rows)
        print_remarks(summary)
