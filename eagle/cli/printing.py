"""Print tables and model text on a terminal. Markup and escape codes in a text have no effect."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from eagle.core.records import Generation
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report import display
from eagle.evaluation.report.breakdown_tables import breakdown_tables
from eagle.evaluation.report.display import FEW_QUESTIONS, marked, number, tables
from eagle.utils.terminal import printable

if TYPE_CHECKING:
    from eagle.builder.method import Method

_GAP = 2  # The spaces between two columns.


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A table that is wider than the terminal is split, and each part repeats the first column."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # The output is a file or a pipe, which has no width.
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [_GAP + max(map(cell_len, column)) for column in zip(header, *cells, strict=True)]
    parts = [[0]]
    for column in range(1, len(header)):
        if (
            len(parts[-1]) > 1
            and sum(widths[n] for n in [*parts[-1], column]) > console.width + _GAP
        ):
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        columns = (Column(header[n], overflow="fold") for n in part)
        table = Table(
            *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for row in cells:
            table.add_row(*(row[n] for n in part))
        if part is not parts[0]:
            print()
        console.print(table)


def print_titled(table: display.Table) -> None:
    print()
    print_paragraph(table.title)
    if table.rows:
        print_table(table.header, table.rows)
    for note in table.notes:
        print_paragraph(f"note: {note}")


def print_paragraph(text: str) -> None:
    text = printable(text)
    if sys.stdout.isatty():
        width = min(100, shutil.get_terminal_size().columns)
        text = textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False)
    print(text)


def answer_figures(generation: Generation, method: "Method") -> str:
    totals = Totals.of(generation, levels=0)
    return (
        f"{totals.new_tokens} tokens, {number(totals.tokens_per_second, 1)} tokens/s, "
        f"tau {number(totals.tau)}, stopped at {generation.stop_reason}"
        + (f"; lossy (--accept {method.sampling.accept})" if method.is_lossy else "")
    )


def print_remarks(summary: Summary) -> None:
    for label, key in (("warning", "warnings"), ("note", "notes")):
        for remark in summary.get(key, []):
            print_paragraph(f"{label}: {remark}")


def print_stats(summary: Summary) -> None:
    name = marked(summary["file"], summary)
    temperature = summary["temperature"]
    at = "mixed temperatures" if summary["per_temperature"] else f"temperature {temperature}"
    rule = summary["accept"] and f", --accept {summary['accept']} at {at}"
    print_paragraph(
        f"{name}: {summary['questions']} questions, {summary['turns']} turns{rule or ''}"
    )
    for table in tables(summary) + breakdown_tables(summary):
        print_titled(table)
    print()
    if "base_file" in summary:
        print_paragraph(
            f"Against {summary['base_file']}: same output on {summary['identical_questions']} of "
            f"{summary['questions']} questions."
        )
        if summary["diagnosis"]:
            print_paragraph(summary["diagnosis"]["explanation"])
    print_remarks(summary)
    print_few_questions(summary["questions"])


def print_few_questions(count: int) -> None:
    if 1 < count < FEW_QUESTIONS:
        print_paragraph(
            f"note: with fewer than {FEW_QUESTIONS} questions, intervals are too narrow"
        )
