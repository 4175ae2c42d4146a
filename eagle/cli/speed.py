"""The `speed` script of upstream EAGLE and Spec-Bench, which prints speedups from answer files.

`speed` and `get_single_speedup` stand in for Spec-Bench's functions of those names.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph, print_remarks, print_table
from eagle.cli.running import announce
from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import File, Summary, stats
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.questions.sets import task_of
from eagle.evaluation.report.formatting import number

# Each heading of the table maps to a key of a run's summary.
_COLUMNS = {
    "#Mean accepted tokens": "tau",
    "Tokens per second": "spec_bench_tokens_per_second",
    "For the baseline": "base_spec_bench_tokens_per_second",
    "Speedup ratio": "spec_bench_speedup",
    "Pooled speedup": "speedup",
}


@dataclass(frozen=True)
class SpeedOptions:
    """Print Spec-Bench's figures for each task. Each rate is a mean over the questions.

    Example:
      python -m eagle.evaluation.speed --file-path eagle.jsonl --base-path baseline.jsonl
    """

    file_path: tuple[Path, ...]
    """The method's answer file, or one for each of several runs."""
    base_path: tuple[Path, ...]
    """The baseline's answer file, or one for each run."""
    tokenizer_path: str | None = None
    """This has no effect, because the token counts come from the two files themselves."""
    mean_report: FlagCreatePairsOff[bool] = False
    """Give the mean and standard deviation over the runs, in place of a table for each."""


PARSER = Parser(SpeedOptions)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"reading {some_of(options.file_path)}")
    _print_speeds(options)


def speed(
    jsonl_file: File,
    jsonl_file_base: File,
    tokenizer: object = None,
    task: str | None = None,
    report: bool = True,
) -> tuple[float, float, float, list[int]]:
    """Return the tokens/s of a run and of its baseline, their ratio, and the accept lengths.

    `task` is the name of a Spec-Bench task, a category of questions, or "overall". `tokenizer` has
    no effect.
    """
    summary = stats(jsonl_file, jsonl_file_base)
    if not task:
        task = "overall"
    groups = {**summary["per_category"], **summary["per_task"], "overall": summary}
    require(task in groups, f"{jsonl_file} has no task {task}; it has {some_of(groups, 20)}")
    figures = groups[task]
    if report:
        print_table(["Task", *_COLUMNS], [_row(task, [figures])])
    return (
        figures["spec_bench_tokens_per_second"],
        figures["base_spec_bench_tokens_per_second"],
        figures["spec_bench_speedup"],
        _accept_lengths(Path(jsonl_file), task),
    )


def get_single_speedup(
    jsonl_file: File, jsonl_file_base: File, tokenizer_path: object = None
) -> None:
    """Print the figures of every task. `tokenizer_path` has no effect."""
    _print_speeds(SpeedOptions(file_path=(Path(jsonl_file),), base_path=(Path(jsonl_file_base),)))


def _accept_lengths(path: Path, task: str) -> list[int]:
    """Return the number of tokens that each round emitted, in the answers that belong to `task`."""
    lengths: list[int] = []
    for answer in AnswerReader(path):
        if answer.is_plain_request:
            continue  # A server's client turned speculation off, so this answer had no drafts.
        groups = ("overall", answer.category, task_of(answer.category, answer.bench_name))
        answer_lengths = answer.choices[0].accept_lengths
        if task in groups and answer_lengths:
            lengths += answer_lengths
    return lengths


def _print_speeds(options: SpeedOptions) -> None:
    files = options.file_path
    bases = options.base_path
    require(
        files and len(bases) in (1, len(files)), "give one --base-path, or one for each --file-path"
    )
    if len(bases) == 1:
        bases *= len(files)
    summaries = [stats(file, base) for file, base in zip(files, bases, strict=True)]

    if options.mean_report:
        _print_task_table(summaries)
    else:
        for summary in summaries:
            _print_task_table([summary])


def _print_task_table(runs: Sequence[Summary]) -> None:
    """Print one table for all of `runs`, with a row for each task that they all have."""
    print_paragraph(", ".join(run["file"] for run in runs))
    rows = []
    for task in runs[0]["per_task"]:
        if all(task in run["per_task"] for run in runs):
            rows.append(_row(task, [run["per_task"][task] for run in runs]))
    rows.append(_row("overall", runs))
    print_table(["Task", *_COLUMNS], rows)
    for run in runs:
        print_remarks(run)


def _row(task: str, runs: Sequence[Summary]) -> list[str]:
    """Return a task's row. With several runs, a cell has their mean and standard deviation."""
    cells = [task]
    for key in _COLUMNS.values():
        values = [run[key] for run in runs]
        if None in values:
            cells.append(number(None))
        elif len(values) == 1:
            cells.append(number(values[0], 3))
        else:
            cells.append(f"{statistics.mean(values):.3f} (sd {statistics.stdev(values):.3f})")
    return cells
