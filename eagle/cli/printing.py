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
from eagle.evaluation.report.breakdown_tables import breakdown_tables
from eagle.evaluation.report.formatting import FEW_QUESTIONS, number
from eagle.evaluation.report.names import with_caveats
from eagle.evaluation.report.summary_tables import tables
from eagle.evaluation.report.table import Table as ReportTable
from eagle.utils.terminal import printable

if TYPE_CHECKING:
    from eagle.builder.method import Method

_COLUMN_GAP = 2  # This many spaces lie between two columns of a table.
_FILE_WIDTH = 200  # Tables may be this wide in a file or a pipe, which has no screen width.
_MAX_PARAGRAPH_WIDTH = 100


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table. If it is too wide, it is split into parts that each repeat column 0."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(header, *cells, strict=True)]

    for part, columns in enumerate(_split_columns(widths, console.width)):
        headings = [Column(header[column], overflow="fold") for column in columns]
        table = Table(
            *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for row in cells:
            table.add_row(*(row[column] for column in columns))
        if part > 0:
            print()
        console.print(table)


def _split_columns(widths: Sequence[int], max_width: int) -> list[list[int]]:
    """Divide a table's columns into parts that fit in `max_width`, and return their indices.

    Every part starts with column 0. It has at least one other column, even if that makes it too
    wide.
    """
    parts = [[0]]
    for column in range(1, len(widths)):
        part = parts[-1]
        used_width = sum(widths[earlier] + _COLUMN_GAP for earlier in part)
        if len(part) > 1 and used_width + widths[column] > max_width:
            parts.append([0, column])
        else:
            part.append(column)
    return parts


def print_titled(table: ReportTable) -> None:
    """Print a table with its title above it, and its notes below it."""
    print()
    print_paragraph(table.title)
    if table.rows:
        print_table(table.header, table.rows)
    for note in table.notes:
        print_paragraph(f"note: {note}")


def print_paragraph(text: str) -> None:
    """Print a text, wrapped for a terminal. In a file or a pipe, the text stays on one line."""
    text = printable(text)
    if sys.stdout.isatty():
        width = min(_MAX_PARAGRAPH_WIDTH, shutil.get_terminal_size().columns)
        text = textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False)
    print(text)


def answer_figures(generation: Generation, method: "Method") -> str:
    """Return the line that follows an answer: its length, speed, tau and reason for stopping."""
    totals = Totals.of(generation, levels=0)
    figures = (
        f"{totals.new_tokens} tokens, {number(totals.tokens_per_second, 1)} tokens/s, "
        f"tau {number(totals.tau)}, stopped at {generation.stop_reason}"
    )
    if method.is_lossy:
        figures += f"; lossy (--accept {method.sampling.accept})"
    return figures


def print_remarks(summary: Summary) -> None:
    """Print the warnings and the notes that a summary holds."""
    for warning in summary.get("warnings", []):
        print_paragraph(f"warning: {warning}")
    for note in summary.get("notes", []):
        print_paragraph(f"note: {note}")


def print_stats(summary: Summary) -> None:
    """Print everything that `eagle stats` says about one answer file."""
    print_paragraph(_stats_heading(summary))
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
    warn_if_few_questions(summary["questions"])


def _stats_heading(summary: Summary) -> str:
    name_with_caveats = with_caveats(summary["file"], summary)  # An example is "run.jsonl (lossy)".
    heading = f"{name_with_caveats}: {summary['questions']} questions, {summary['turns']} turns"
    if not summary["accept"]:
        return heading
    if summary["per_temperature"]:
        return f"{heading}, --accept {summary['accept']} at mixed temperatures"
    return f"{heading}, --accept {summary['accept']} at temperature {summary['temperature']}"


def warn_if_few_questions(question_count: int) -> None:
    """Print a note if there are too few questions for the confidence intervals to be trusted."""
    if 1 < question_count < FEW_QUESTIONS:
        print_paragraph(
            f"note: with fewer than {FEW_QUESTIONS} questions, intervals are too narrow"
        )
