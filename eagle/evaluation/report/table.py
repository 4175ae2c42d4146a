"""A table of text, and the columns that several tables share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.report.formatting import UNKNOWN, format_with_interval, number, percent

# A column is a function that takes a row's statistics, and returns the text of its cell.
Column = Callable[[Figures], str]


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted, so that a terminal or a page can show it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def without_unknown_columns(self) -> "Table":
        """Return this table without the columns in which no row has a value."""
        kept = [
            column
            for column in range(len(self.header))
            if any(row[column] != UNKNOWN for row in self.rows)
        ]
        header = [self.header[column] for column in kept]
        rows = [[row[column] for column in kept] for row in self.rows]
        return Table(self.title, header, rows, self.notes)


def table_of(
    title: str,
    named_rows: Iterable[tuple[str, Figures]],
    columns: Mapping[str, Column],
    notes: Sequence[str] = (),
) -> Table:
    """Make a table with a row for each pair of a name and its statistics.

    `columns` maps each heading to its `Column`. A column is left out if no row has a value in it.
    """
    rows = []
    for name, figures in named_rows:
        cells = [format_cell(figures) for format_cell in columns.values()]
        rows.append([name, *cells])
    return Table(title, ["", *columns], rows, notes).without_unknown_columns()


def count_column(key: str) -> Column:
    return number_column(key, digits=0)


def number_column(key: str, digits: int = 2) -> Column:
    return lambda figures: number(figures.get(key), digits)


def column_with_interval(key: str) -> Column:
    """Return a column that shows a statistic with its confidence interval."""
    return lambda figures: format_with_interval(
        figures.get(key), figures["intervals"].get(key), digits=3
    )


def _time_share_column(phase: str) -> Column:
    return lambda figures: percent((figures["time_shares"] or {}).get(phase))


def _judged_questions(figures: Figures) -> str:
    if "scored_questions" not in figures:
        return UNKNOWN
    return f"{figures['scored_questions']} of {figures['questions']}"


SPEED_COLUMNS: dict[str, Column] = {
    "tokens/s": number_column("tokens_per_second", digits=1),
    "baseline's": number_column("base_tokens_per_second", digits=1),
    "speedup": column_with_interval("speedup"),
    "decoding speedup": column_with_interval("decoding_speedup"),
    "Spec-Bench speedup": number_column("spec_bench_speedup", digits=3),
    "break-even tau": number_column("break_even_tau"),
    "predicted speedup": column_with_interval("predicted_speedup"),
    "predicted break-even tau": number_column("predicted_break_even_tau"),
    "encoder": _time_share_column("encoder"),
    "prefill": _time_share_column("prefill"),
    # A share of 0 is shown as unknown, so that the column appears only if something was cached.
    "prompt cached": lambda figures: percent(figures["cached_share"] or None),
}
# Wherever an accuracy is shown, the numbers of questions and answers that it covers are shown too.
# In the headings below, an answer is "cut" if a token limit ended it before it was complete.
JUDGED_COLUMNS: dict[str, Column] = {
    "accuracy": column_with_interval("accuracy"),
    "questions judged": _judged_questions,
    "answers judged": count_column("scored_turns"),
    "of them cut": count_column("cut_turns"),
}
ACCURACY_COLUMNS: dict[str, Column] = {
    "tau": column_with_interval("tau"),
    **JUDGED_COLUMNS,
    "baseline's": column_with_interval("base_accuracy"),
    "baseline's cut": count_column("base_cut_turns"),
    "difference": column_with_interval("accuracy_difference"),
}
