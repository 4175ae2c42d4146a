"""Read the reference answers in a CSV or TSV file, as a spreadsheet or a data frame saved them.

Such a file has no types, and a spreadsheet rewrites what it takes for a number or a date: 1/2
becomes 2-Jan, and 2.5 may become 2,5. Each cell is therefore handled in one of three ways:

- If the cell can mean only one thing, it is read as that.
- If one meaning is much likelier than the others, it is chosen, and a warning names the line.
- If the value is lost, or two meanings are both likely, the file is refused.

A text inside a JSON list, such as ["2-Jan"], is always taken as it is.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from eagle.conversations.cells import list_in
from eagle.errors import EagleError, require

# People and programs write these texts for a missing value.
_MISSING = {"n/a", "N/A", "n.a.", "NA", "#N/A", "#NV", "<NA>", "nan", "NaN", "None", "null", "NULL"}
_MISSING |= {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}
# Writing a cell as ="1/2" or as '1/2 stops a spreadsheet from converting it.
_QUOTED_AS_TEXT = re.compile(r"""="(.*)"|'([-+=]?\d[^']*)""")
_LIST_WITH_TEXT = re.compile(r"""\[(?:[\s\[\],.\d-]|None|null|nan|NaN)*["'].*\]""", re.DOTALL)
_LIST_OF_NUMBERS = re.compile(r"\[(?:[\s\[\],.\d-]|None|null|nan|NaN)+\]")
_MONTH = r"(?:jan|feb|mar|mär|mrz|apr|may|mai|jun|jul|aug|sep|oct|okt|nov|dec|dez)"
_CURRENCY = "[$€£¥₹]"

# A cell that matches one of these patterns is refused. The pattern's value here goes into the error
# message.
_DAMAGE = {
    r"#[A-Z/0]+[!?]|#{3,}|Err:\d+": "is a spreadsheet's error",
    r"=.+": "is a formula, and not its value",
    rf"(?i)\d\d?(?:-|\. ?){_MONTH}\.?|{_MONTH}[-.] ?\d\d|\d\d?月\d\d?日": (
        "is a date that a spreadsheet made from a fraction or a range, such as 1/2"
    ),
    r"-?\d(?:[.,]\d{1,5})?E\+(?:1[1-9]|[2-9]\d)": "is a long number that a spreadsheet rounded",
    rf"\({_CURRENCY}?(?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?\)|\d[\d.,]*-": (
        "may be a negative number, as accountants write it"
    ),
}
# This pattern matches the dates and times that a spreadsheet makes from a fraction or a ratio. For
# example, 1/2 may become 2024-01-02 or 2024-01-02 00:00:00, and 3:45 may become 3:45:00.
_DATE_OR_TIME = re.compile(
    rf"(?i)(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.](?:\d\d?|{_MONTH})[-/.](?:\d\d|\d{{4}}))"
    r"(?:[ T]0?0:00(?::00)?)?|\d\d?:\d\d:00(?: [AP]M)?"
)

_NUMBER = re.compile(
    rf"(?P<sign>[-+\u2212]?){_CURRENCY}? ?(?P<digits>\d(?:[\d.,'\u2019\s]*\d)?)"
    rf"(?P<suffix>[eE][-+]?\d+|\s?%)?(?:\s?{_CURRENCY})?"
)
# For each decimal mark (point or comma), this pattern matches the digits of a number that uses that
# mark. The digits may be grouped in thousands.
_DIGITS_BY_MARK = {
    ".": re.compile(r"(?:[1-9]\d{0,2}(?:[,'\u2019\s]\d{3})+|\d+)(?:\.\d+)?"),
    ",": re.compile(r"(?:[1-9]\d{0,2}(?:[.'\u2019\s]\d{3})+|\d+)(?:,\d+)?"),
}
_TWO_INTEGERS = re.compile(r"-?\d+,\d+")


class Cell(NamedTuple):
    """One cell of a table's column of references."""

    where: str
    """The cell's file and line, for warnings and errors."""
    text: str
    turns: int
    """The number of turns that the cell's question has."""


def read_references(cells: Sequence[Cell], delimiter: str) -> list[Any]:
    """Return the reference in each cell of a column, with None for a cell that holds none."""
    column = _ReferenceColumn(cells, delimiter)
    references = [column.read(cell) for cell in cells]

    for guess, doubtful in column.doubts.items():
        first = doubtful[0]
        others = f" (cells like it: {len(doubtful) - 1} more)" if len(doubtful) > 1 else ""
        logging.getLogger(__name__).warning(
            "%s: the reference %s is read as %s%s", first.where, first.text.strip(), guess, others
        )
    return references


class _ReferenceColumn:
    """Reads the cells of one column. The whole column shows which decimal mark is in use."""

    def __init__(self, cells: Sequence[Cell], delimiter: str) -> None:
        self.doubts: dict[str, list[Cell]] = defaultdict(list)
        """Maps the description of each guess to the cells for which that guess was made."""
        # Spreadsheets separate cells with semicolons in countries that write a decimal comma.
        self._expects_decimal_commas = delimiter == ";"
        self._has_numbers = False
        # A decimal mark (point or comma) is proven if some cell is a valid number only with that
        # mark. For example, 2.5 proves the point, whereas 1.234 proves nothing.
        self._proven_marks: set[str] = set()

        for cell in cells:
            text = cell.text.strip()
            marks = _possible_decimal_marks(text)
            if marks:
                self._has_numbers = True
            # A cell such as 2,5 proves no decimal comma, because it may be a list of two numbers.
            may_be_a_list = _TWO_INTEGERS.fullmatch(text) and not self._expects_decimal_commas
            if len(marks) == 1 and not may_be_a_list:
                self._proven_marks |= marks

    def read(self, cell: Cell) -> Any:
        """Return the reference in a cell, or refuse the cell if its value is lost."""
        text = cell.text.strip()
        if text in _MISSING:
            self._warn_read_as(cell, "no reference, so its question is not judged")
            return None

        quoted = _QUOTED_AS_TEXT.fullmatch(text)
        if quoted:  # The cell is like ="1/2" (group 1) or '1/2 (group 2). Both mean 1/2.
            return quoted[1] or quoted[2]
        if _LIST_WITH_TEXT.fullmatch(text) or _LIST_OF_NUMBERS.fullmatch(text):
            return self._list(cell)

        for pattern, damage in _DAMAGE.items():
            if re.fullmatch(pattern, text):
                raise _refusal(cell, damage)
        if _DATE_OR_TIME.fullmatch(text):
            if self._has_numbers:
                raise _refusal(cell, "may be a fraction or a ratio that became a date or a time")
            self._warn_read_as(cell, "text, though a spreadsheet may have made it from a fraction")
        elif _possible_decimal_marks(text):
            return self._number(cell)
        return cell.text

    def _warn_read_as(self, cell: Cell, guess: str) -> None:
        """Note a guess, for which `read_references` warns "the reference ... is read as GUESS"."""
        self.doubts[guess].append(cell)

    def _list(self, cell: Cell) -> Any:
        """Read a cell in square brackets.

        The cell is either a list of references, or one reference that is an interval or a vector.
        """
        text = cell.text.strip()
        is_numeric = bool(_LIST_OF_NUMBERS.fullmatch(text))
        has_one_value = len(re.findall(r"[\w.]+", text)) == 1
        if is_numeric and cell.turns == 1 and not has_one_value:
            self._warn_read_as(cell, "an interval or a vector; put quotes around alternatives")
            return text

        try:
            values = list_in(text)
        except ValueError as error:
            raise EagleError(f"{cell.where}: reference: {error}") from None
        require(
            not is_numeric or len(values) == cell.turns,
            f"{cell.where}: the reference {text} does not have an entry for each of the "
            f"{cell.turns} turns",
        )
        return [None if _is_nan(value) else value for value in values]

    def _number(self, cell: Cell) -> str:
        """Return a numeric cell's text, rewritten if needed so that its decimal mark is a point."""
        text = cell.text.strip()
        marks = _possible_decimal_marks(text)
        spellings = {mark: _plain_number(text, mark) for mark in marks}
        if marks == {"."}:
            return _without_unusual_grouping(text)
        if marks == {","}:
            return self._number_with_a_comma(cell, spellings[","])
        if spellings["."] == spellings[","]:
            return _without_unusual_grouping(text)

        # The cell is like 1,234 or 1.234, where the mark may be decimal or may separate thousands.
        # `_proven_marks` holds the decimal marks that the column's unambiguous cells use.
        if self._proven_marks == {","}:
            self._warn_read_as(cell, "a number of a column that has decimal commas")
            return spellings[","]
        column_mixes_marks = self._proven_marks == {",", "."}
        only_delimiter_suggests_commas = self._expects_decimal_commas and not self._proven_marks
        if column_mixes_marks or only_delimiter_suggests_commas:
            raise _refusal(cell, f"may be {spellings['.']} or {spellings[',']}")

        # The decimal mark is taken to be the point. That is only a guess if the file's delimiter
        # suggests commas, or if no other cell has a decimal point.
        if self._expects_decimal_commas or not self._proven_marks:
            self._warn_read_as(cell, "a number whose decimal mark is the point")
        return text  # With the point as its decimal mark, the cell is right as it is written.

    def _number_with_a_comma(self, cell: Cell, decimal: str) -> str:
        """Read a cell such as 2,5, which may mean the number 2.5 or the two solutions 2 and 5.

        `decimal` is the cell written as a number with a decimal point.
        """
        text = cell.text.strip()
        if not _TWO_INTEGERS.fullmatch(text):
            return decimal
        if self._proven_marks == {","}:
            self._warn_read_as(cell, "a number of a column that has decimal commas")
            return decimal
        listed = text.replace(",", ", ")
        if self._proven_marks == {"."}:
            self._warn_read_as(cell, "a list, because the column has decimal points")
            return listed
        raise _refusal(cell, f"may be the number {decimal} or the list {listed}")


def _possible_decimal_marks(text: str) -> set[str]:
    """Return each of "." and "," that, taken as the decimal mark, makes `text` a valid number."""
    number = _NUMBER.fullmatch(text)
    if not number:
        return set()
    return {mark for mark, digits in _DIGITS_BY_MARK.items() if digits.fullmatch(number["digits"])}


def _plain_number(text: str, decimal_mark: str) -> str:
    """Spell a number with a decimal point, and without a currency or groups of thousands."""
    number = _NUMBER.fullmatch(text)
    assert number is not None
    sign = "" if number["sign"] in ("", "+") else "-"
    digits = re.sub(rf"[^\d{decimal_mark}]", "", number["digits"]).replace(",", ".")
    return sign + digits + (number["suffix"] or "").strip()


def _without_unusual_grouping(text: str) -> str:
    """Rewrite a number such as 1 000 or 1'000 as 1000. Its decimal mark must be the point, if any.

    A number in the usual English notation, such as 1,000 or $2.50, stays as the user wrote it.
    """
    has_space_or_apostrophe = re.search(r"\d['\u2019\s]\d", text)
    return _plain_number(text, decimal_mark=".") if has_space_or_apostrophe else text


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _refusal(cell: Cell, fault: str) -> EagleError:
    text = cell.text.strip()
    return EagleError(
        f"{cell.where}: the reference {text} {fault}. Write the right value in a column that is "
        f'formatted as text, or as a list to have it taken as it is: ["{text}"]'
    )
