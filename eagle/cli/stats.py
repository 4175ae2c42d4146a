"""The `eagle stats` command."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from eagle.cli.parser import Parser
from eagle.cli.printing import print_stats, print_titled
from eagle.cli.running import announce
from eagle.errors import require, some_of
from eagle.evaluation.analysis.difference import difference, differences
from eagle.evaluation.analysis.pooling import variants_of
from eagle.evaluation.analysis.summary import Summary, stats_of
from eagle.evaluation.questions.reader import Question, look_up_questions
from eagle.evaluation.report.difference_tables import differences_table
from eagle.evaluation.report.flat import flatten, write_csv
from eagle.evaluation.report.grid import with_distinguishing_labels
from eagle.evaluation.report.names import run_names
from eagle.evaluation.report.paper import latex, markdown
from eagle.evaluation.report.variant_tables import variant_notes, variant_record, variant_tables
from eagle.options import flag
from eagle.utils.terminal import printable

_Breakdown = Literal["context", "position", "token", "confidence", "choice", "all"]
_OUTPUT_FORMATS = ("json", "csv", "markdown", "latex")


@dataclass(frozen=True)
class FileOptions:
    """The options that `eagle stats` and `eagle report` share."""

    files: Positional[tuple[Path, ...]]
    """One or more answer files, from this project, upstream EAGLE or Spec-Bench."""
    base: UseAppendAction[tuple[Path, ...]] = ()
    """A baseline's answers to the same questions. This adds the speedup, and an explanation of what
    limits it. Give one baseline for all the files, or one for each file in the same order. A run
    that was made with `--paired` finds its own baseline."""
    bench_name: str | None = None
    """The name of the question set. It supplies the questions' categories, which upstream EAGLE's
    answer files lack."""
    question_file: Path | None = None
    """The question set as a file, in place of `--bench-name`."""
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
        """The baseline of each file, or None for each file if no baseline is given."""
        if not self.base:
            return [None] * len(self.files)
        if len(self.base) == 1:
            return [self.base[0]] * len(self.files)
        return list(self.base)


@dataclass(frozen=True)
class StatsOptions(FileOptions):
    """Print tau, n-alpha and the speed of each answer file, and explain what limits them.

    Tau is the mean number of tokens that a round emits. N-alpha is the acceptance rate at each
    level of the draft.

    Example:
      eagle stats eagle.jsonl --base baseline.jsonl
    """

    by: UseAppendAction[tuple[_Breakdown, ...]] = ()
    """Also break the acceptance down in this way. `all` gives every breakdown that the file has
    the data for."""
    pool_seeds: FlagCreatePairsOff[bool] = False
    """Print one row for all the runs that differ only in the seed that trained their heads. Its
    intervals cover both the seeds and the questions."""
    json: FlagCreatePairsOff[bool] = False
    """Print one line of JSON for each file."""
    csv: FlagCreatePairsOff[bool] = False
    """Print CSV, with a row for each task, category and turn of each file."""
    markdown: FlagCreatePairsOff[bool] = False
    """Print one Markdown table, with methods as rows and tasks as columns."""
    latex: FlagCreatePairsOff[bool] = False
    """Print the table of `--markdown` as a LaTeX tabular."""
    intervals: FlagCreatePairsOff[bool] = False
    """Add 95% intervals to the table of `--markdown` or `--latex`."""
    versus: Path | None = None
    """An answer file to compare each file with, question by question. The default is the first
    file. With --pool-seeds, it stands for all the seeds of its variant."""

    def __post_init__(self) -> None:
        super().__post_init__()
        format_flags = [flag(name) for name in _OUTPUT_FORMATS if getattr(self, name)]
        require(len(format_flags) < 2, f"give {' or '.join(format_flags[:2])}, not both")
        if self.intervals:
            require(
                self.markdown or self.latex,
                "--intervals needs --markdown or --latex; the other forms always have intervals",
            )
        if self.pool_seeds:
            require(not self.by, "--by describes single runs, so it rules out --pool-seeds")
        elif self.csv or self.markdown or self.latex:
            require(not self.versus, f"--versus cannot be used with {format_flags[0]}; use --json")
            require(not self.by, f"--by cannot be used with {format_flags[0]}; use --json")


# `common` names the most used options, which --help lists first.
PARSER = Parser(StatsOptions, common="base by versus pool_seeds json")


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"reading {some_of(options.files)}")
    questions_by_id = look_up_questions(options.bench_name, options.question_file)
    if options.pool_seeds:
        _print_variants(options, questions_by_id)
        return

    summaries = stats_of(options.files, options.bases, questions_by_id, options.by, options.scorer)
    if options.versus:
        for summary in summaries:
            summary["difference"] = difference(summary["file"], options.versus)

    if options.json:
        for summary in summaries:
            print(json.dumps(summary))
    elif options.csv:
        write_csv([record for summary in summaries for record in flatten(summary)], sys.stdout)
        _print_remarks_to_stderr(summaries)
    elif options.markdown or options.latex:
        format_table = markdown if options.markdown else latex
        print(format_table(*summaries, intervals=options.intervals))
        _print_remarks_to_stderr(summaries)
    else:
        for index, summary in enumerate(summaries):
            if index > 0:
                print()
            print_stats(summary)
        _print_differences(options, summaries, questions_by_id)


def _print_variants(options: StatsOptions, questions: Mapping[str, Question]) -> None:
    variants = variants_of(
        options.files, options.bases, questions, options.scorer, versus=options.versus
    )
    if options.json:
        for variant in variants:
            print(json.dumps(variant))
    elif options.csv or options.markdown or options.latex:
        if options.csv:
            write_csv([variant_record(variant) for variant in variants], sys.stdout)
        else:
            print(markdown(*variants) if options.markdown else latex(*variants))
        for note in variant_notes(variants):
            print(printable(note), file=sys.stderr)
    else:
        for table in variant_tables(variants):
            print_titled(table)


def _print_remarks_to_stderr(summaries: Sequence[Summary]) -> None:
    """Print the warnings and notes on standard error, so that the table alone can be redirected."""
    for summary in summaries:
        for remark in summary.get("warnings", []) + summary["notes"]:
            print(printable(f"{summary['file']}: {remark}"), file=sys.stderr)


def _print_differences(
    options: StatsOptions, summaries: Sequence[Summary], questions: Mapping[str, Question]
) -> None:
    """Compare each file, question by question, with --versus or else with the first file."""
    # A file's entry is its difference, or a string that says why it cannot be compared. The entry
    # is None if there is no other file to compare it with.
    file_differences: Sequence[Summary | str | None]
    if not options.versus and len(summaries) > 1:
        file_differences = differences(summaries, summaries[0], questions)
    else:
        # With --versus, `command` has already stored a difference in each summary.
        file_differences = [summary.get("difference") for summary in summaries]

    reference_file = options.versus if options.versus else options.files[0]
    table = differences_table(
        file_differences, run_names(with_distinguishing_labels(summaries)), str(reference_file)
    )
    if table:
        print_titled(table)
