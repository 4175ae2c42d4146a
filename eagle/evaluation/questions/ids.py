"""Normalize the ids, categories and references that a spreadsheet or a data frame saved."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, StrictInt

from eagle.errors import require

T = TypeVar("T")

_WHOLE_NUMBER = re.compile(r"(\d+)[.,]00?")  # Three zeros could also be a group of thousands.
_DECIMAL = re.compile(r"\d{1,30}(?:\.\d{1,30})?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[,.'\s]\d{3})+")


def _plain_id(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        whole_number = _WHOLE_NUMBER.fullmatch(value.strip())
        return whole_number[1] if whole_number else value.strip() or None
    if value is None or type(value) is int:
        return value
    raise ValueError("must be an integer or a string")


def _plain_category(value: object) -> object:
    if isinstance(value, float) and value != value:  # A data frame writes NaN for an empty cell.
        return None
    return str(value).strip() or None if type(value) in (int, str) else value


QuestionId = Annotated[StrictInt | str | None, BeforeValidator(_plain_id)]
Category = Annotated[str | None, BeforeValidator(_plain_category)]


class Ids:
    """The ids of one file. 7 and "7" are equal. A record without an id gets its position."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}
        self.numbered = 0

    def admit(self, given: int | str | None, where: str) -> int | str:
        chosen = len(self._places) + 1 if given is None else given
        self.numbered += given is None
        first = self._places.get(str(chosen))
        require(
            first is None,
            f"{where}: question_id {chosen} is in use at {first}"
            + ("; give every record an id, or none" if self.numbered else "; keep one of them"),
        )
        self._places[str(chosen)] = where.rpartition(", ")[2]
        return chosen


class ById(Mapping[str, T]):
    """Records by their ids, of which a spreadsheet may have respelled those that are numbers.

    An id that is missing finds the record whose id has the same value, such as 7 for 007 or
    1,200 for 1200, provided that there is only one.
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
    if _THOUSANDS.fullmatch(question_id):
        return Decimal(re.sub(r"\D", "", question_id))
    return Decimal(question_id) if _DECIMAL.fullmatch(question_id) else None


def _as_json(value: Any) -> Any:
    """A table's empty cell is NaN, and its other cells may be dates or decimals."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)


# It is the right answer to the last turn, or a list with an entry for each turn.
Reference = Annotated[Any, BeforeValidator(_as_json)]
