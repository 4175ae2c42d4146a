"""Upstream's and Spec-Bench's `speed` script."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff

from eagle.cli.printing import print_paragraph, print_remarks, print_table
from eagle.cli.running import parse
from eagle.errors import require, some_of
from eagle.evaluation.analysis.summary import File, Summary, stats
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.questions.sets import task_of
from eagle.evaluation.report.display import number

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


def command(arguments: Sequence[str], program: str) -> None:
    _print(parse(SpeedOptions, arguments, program))


def _print(options: SpeedOptions) -> None:
    files, bases = options.file_path, options.base_path
    require(
        files and len(bases) in (1, len(files)), "give one --base-path, or one for each --file-path"
    )
    summaries = list(map(stats, files, bases * len(files)))
    for runs in [summaries] if options.mean_report else [[each] for each in summaries]:
        print_paragraph(", ".join(run["file"] for run in runs))
        tasks = [
            task for task in runs[0]["per_task"] if all(task in run["per_task"] for run in runs)
        ]
        rows = [_row(task, [run["per_task"][task] for run in runs]) for task in tasks]
        print_table(["Task", *_COLUMNS], [*rows, _row("overall", runs)])
        for run in runs:
            print_remarks(run)


def speed(
    jsonl_file: File,
    jsonl_file_base: File,
    tokenizer: object = None,
    task: str | None = None,
    report: bool = True,
) -> tuple[float, float, float, list[int]]:
    """Return the tokens/s of a run and of its baseline, their ratio, and the accept lengths.

    `task` is one of Spec-Bench's, a category, or "overall". `tokenizer` has no effect.
    """
    whole = stats(jsonl_file, jsonl_file_base)
    task = task or "overall"
    groups = {**whole["per_category"], **whole["per_task"], "overall": whole}
    require(task in groups, f"{jsonl_file} has no task {task}; it has {some_of(groups, 20)}")
    if report:
        print_table(["Task", *_COLUMNS], [_row(task, [groups[task]])])
    lengths = [
        length
        for answer in AnswerReader(Path(jsonl_file))
        if not answer.is_plain_request
        and task
        in (
            "overall",
            answer.category,
            task_of(answer.category, answer.bench_name),
        )
        for length in answer.choices[0].accept_lengths or ()
    ]
    _, ours, theirs, ratio, _ = (groups[task][key] for key in _COLUMNS.values())
    return ours, theirs, ratio, lengths


def get_single_speedup(
    jsonl_file: File, jsonl_file_base: File, tokenizer_path: object = None
) -> None:
    """Print the figures of every task. `tokenizer_path` has no effect."""
    _print(SpeedOptions((Path(jsonl_file),), (Path(jsonl_file_base),)))


def _row(task: str, runs: Sequence[Summary]) -> list[str]:
    cells = [task]
    for key in _COLUMNS.values():
        values = [run[key] for run in runs]
        if len(values) == 1 or None in values:
            cells.append(number(None if None in values else values[0], 3))
        else:
            cells.append(f"{statistics.mean(values):.3f} (sd {statistics.stdev(values):.3f})")
    return cells
