"""Normalize the ids, categories and references that a spreadsheet or a data frame saved."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, StrictInt

from eagle.errors import require

T = TypeVar("T")

# A spreadsheet may save the id 7 as 7.0 or 7,00. At most two zeros are matched, because 7,000 could
# mean seven thousand.
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]00?")
_DECIMAL = re.compile(r"\d{1,30}(?:\.\d{1,30})?")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[,.'\s]\d{3})+")


def _normalized_id(value: object) -> object:
    """Return an id without the decimals or spaces that a table added. A blank id is None."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        text = value.strip()
        whole_number = _WHOLE_NUMBER.fullmatch(text)
        if whole_number:
            return whole_number[1]
        return text or None
    if value is None or type(value) is int:
        return value
    raise ValueError("must be an integer or a string")


def _normalized_category(value: object) -> object:
    """Return a category as stripped text. A blank category is None."""
    if isinstance(value, float) and math.isnan(value):  # A data frame writes NaN for an empty cell.
        return None
    if type(value) in (int, str):
        return str(value).strip() or None
    return value


QuestionId = Annotated[StrictInt | str | None, BeforeValidator(_normalized_id)]
Category = Annotated[str | None, BeforeValidator(_normalized_category)]


class IdAssigner:
    """Gives each record of one file a unique id. The ids 7 and "7" count as the same."""

    def __init__(self) -> None:
        self.num_generated = 0
        """How many records stated no id, and so were given a generated id."""
        self._line_of_id: dict[str, str] = {}

    def assign(self, stated_id: int | str | None, where: str) -> int | str:
        """Return the next record's id: `stated_id`, or else its position in the file, from 1.

        `where` names the record's file and line. The error for a duplicate id quotes it.
        """
        question_id = stated_id
        if question_id is None:
            question_id = len(self._line_of_id) + 1
            self.num_generated += 1

        earlier_line = self._line_of_id.get(str(question_id))
        advice = "give every record an id, or none" if self.num_generated else "keep one of them"
        require(
            earlier_line is None,
            f"{where}: question_id {question_id} is in use at {earlier_line}; {advice}",
        )
        _, _, line = where.rpartition(", ")
        self._line_of_id[str(question_id)] = line
        return question_id


class ById(Mapping[str, T]):
    """A mapping from ids to records that tolerates the ways in which spreadsheets write numbers.

    A numeric id finds the record whose id has the same value, provided that only one record has
    that value. So 7 finds 007, and 1200 finds 1,200.
    """

    def __init__(self, records: Mapping[str, T]) -> None:
        self._records = records
        self._spellings: dict[Decimal | None, list[str]] = defaultdict(list)
        for spelling in records:
            self._spellings[_value_of_id(spelling)].append(spelling)

    def __getitem__(self, question_id: str) -> T:
        value = _value_of_id(question_id)
        spellings = self._spellings.get(value, [])
        if value is not None and len(spellings) == 1:
            return self._records[spellings[0]]
        return self._records[question_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


def _value_of_id(question_id: str) -> Decimal | None:
    """Return the number that an id spells, or None if the id is not a number."""
    if _GROUPED_THOUSANDS.fullmatch(question_id):
        return Decimal(re.sub(r"\D", "", question_id))
    return Decimal(question_id) if _DECIMAL.fullmatch(question_id) else None


def _as_json(value: Any) -> Any:
    """Return a table's cell as a JSON value.

    NaN becomes None. A date or a `Decimal` becomes a string.
    """
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)


# A reference is the right answer to the last turn, or a list with an entry for each turn.
Reference = Annotated[Any, BeforeValidator(_as_json)]
