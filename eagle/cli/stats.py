"""The `eagle stats` command."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from eagle.cli.printing import print_stats
from eagle.cli.running import parse
from eagle.errors import require
from eagle.evaluation.analysis.summary import stats_of
from eagle.evaluation.questions.reader import look_up
from eagle.evaluation.report.flat import write_csv
from eagle.utils.terminal import printable


@dataclass(frozen=True)
class FileOptions:
    files: Positional[tuple[Path, ...]]
    """The answer files, from this project, upstream EAGLE or Spec-Bench."""
    # A baseline's answers to the same questions. This adds the speedup, and what limits it. Give
    # one for all the files, or one for each file in the same order. A run with --paired finds
    # its own.
    base: UseAppendAction[tuple[Path, ...]] = ()
    bench_name: str | None = None
    """The name of the question set. It gives the categories that upstream's files lack."""
    question_file: Path | None = None
    """The question set as a file, in place of --bench-name."""

    def __post_init__(self) -> None:
        require(self.files, "give at least one answer file")
        require(
            len(self.base) in (0, 1, len(self.files)),
            f"give one --base, or one for each of the {len(self.files)} files",
        )

    @property
    def bases(self) -> list[Path | None]:
        given: list[Path | None] = [*self.base] or [None]
        return given if len(given) > 1 else given * len(self.files)


@dataclass(frozen=True)
class StatsOptions(FileOptions):
    """Print tau, n-alpha and the speed of each answer file, and explain what limits them.

    Example:
      eagle stats eagle.jsonl --base baseline.jsonl
    """

    json: FlagCreatePairsOff[bool] = False
    """Print one line of JSON for each file."""
    csv: FlagCreatePairsOff[bool] = False
    """Print CSV, with a row for each task, category and turn of each file."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(StatsOptions, arguments, program)
    require(not (options.json and options.csv), "give --json or --csv, not both")
    known = look_up(options.bench_name, options.question_file)
    summaries = stats_of(options.files, options.bases, known)
    if options.csv:
        write_csv(summaries, sys.stdout)
    for number, summary in enumerate(summaries):
        if options.json:
            print(json.dumps(summary))
        elif options.csv:
            for remark in summary.get("warnings", []) + summary["notes"]:
                print(printable(f"{summary['file']}: {remark}"), file=sys.stderr)
        else:
            print("\n" * bool(number), end="")
            print_stats(summary)
