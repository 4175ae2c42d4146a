"""Normalize the ids, categories and references that a spreadsheet or a data frame saved."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, StrictInt

from eagle.errors import require


def _plain_id(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return value.strip() or None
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


def _as_json(value: Any) -> Any:
    """A table's empty cell is NaN, and its other cells may be dates or decimals."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)


# It is the right answer to the last turn, or a list with an entry for each turn.
Reference = Annotated[Any, BeforeValidator(_as_json)]
