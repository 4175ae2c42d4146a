"""The `eagle stats` command."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from eagle.cli.printing import print_stats, print_titled
from eagle.cli.running import parse
from eagle.errors import require
from eagle.evaluation.analysis.difference import difference, differences
from eagle.evaluation.analysis.summary import Summary, stats_of
from eagle.evaluation.questions.reader import Question, look_up
from eagle.evaluation.report.display import differences_table, run_names
from eagle.evaluation.report.flat import write_csv
from eagle.evaluation.report.grid import labelled
from eagle.evaluation.report.paper import latex, markdown
from eagle.options import flag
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
    scorer: str = "auto"
    """How answers are judged against their references, as in `eagle score`."""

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

    by: UseAppendAction[
        tuple[Literal["context", "position", "token", "confidence", "choice", "all"], ...]
    ] = ()
    """Also break acceptance down by this. all gives each breakdown that the file allows."""
    json: FlagCreatePairsOff[bool] = False
    """Print one line of JSON for each file."""
    csv: FlagCreatePairsOff[bool] = False
    """Print CSV, with a row for each task, category and turn of each file."""
    markdown: FlagCreatePairsOff[bool] = False
    """Print one Markdown table, with methods as rows and tasks as columns."""
    latex: FlagCreatePairsOff[bool] = False
    """Print that table as a LaTeX tabular."""
    intervals: FlagCreatePairsOff[bool] = False
    """Add 95% intervals to the table of --markdown or --latex."""
    versus: Path | None = None
    """Give each file's paired difference from this run. The default is the first file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        forms = [flag(name) for name in ("json", "csv", "markdown", "latex") if getattr(self, name)]
        require(len(forms) < 2, f"give {' or '.join(forms[:2])}, not both")
        require(
            self.markdown or self.latex or not self.intervals,
            "--intervals needs --markdown or --latex; the other forms always have intervals",
        )
        require(
            not (self.versus and (self.csv or self.markdown or self.latex)),
            f"--versus cannot be used with {''.join(forms)}; use --json",
        )
        require(
            not (self.by and (self.csv or self.markdown or self.latex)),
            f"--by cannot be used with {''.join(forms)}; use --json",
        )


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(StatsOptions, arguments, program)
    known = look_up(options.bench_name, options.question_file)
    summaries = stats_of(options.files, options.bases, known, options.by, options.scorer)
    if options.versus:
        for summary in summaries:
            summary["difference"] = difference(summary["file"], options.versus)
    if options.json:
        print(*map(json.dumps, summaries), sep="\n")
    elif options.csv:
        write_csv(summaries, sys.stdout)
        _print_remarks_apart(summaries)
    elif options.markdown or options.latex:
        table = markdown if options.markdown else latex
        print(table(*summaries, intervals=options.intervals))
        _print_remarks_apart(summaries)
    else:
        for number, summary in enumerate(summaries):
            if number:
                print()
            print_stats(summary)
        _print_differences(options, summaries, known)


def _print_remarks_apart(summaries: Sequence[Summary]) -> None:
    for summary in summaries:
        for remark in summary.get("warnings", []) + summary["notes"]:
            print(printable(f"{summary['file']}: {remark}"), file=sys.stderr)


def _print_differences(
    options: StatsOptions, summaries: Sequence[Summary], known: Mapping[str, Question]
) -> None:
    found: Sequence[Summary | str | None] = [summary.get("difference") for summary in summaries]
    if not options.versus and len(summaries) > 1:
        found = differences(summaries, summaries[0], known)
    versus = str(options.versus or options.files[0])
    if table := differences_table(found, run_names(labelled(summaries)), versus):
        print_titled(table)
