"""Read a list out of a table's cell, as JSON, pandas or numpy writes it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from eagle.utils.records import from_text

_LIST = re.compile(r"""\s*\[\s*(["'{]|-?\d|True|False).*\]\s*""", re.DOTALL)
_VALUE = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]]|[\w.]++"""
_VALUE_AND_GAP = re.compile(rf"""({_VALUE})(\s+(?=["'{{\[\w-]))?""", re.DOTALL)


def looks_like_a_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def list_in(cell: str) -> list[Any]:
    """Raise a ValueError if the cell does not hold a whole list."""
    with suppress(json.JSONDecodeError):
        return list(from_text(cell))
    # numpy puts no commas between items, and Python would then join ['a' 'b'] into one text.
    source = _VALUE_AND_GAP.sub(lambda match: match[1] + ("," if match[2] else ""), cell.strip())
    # A data frame writes a missing item as nan, which is not a literal of Python.
    source = _VALUE_AND_GAP.sub(lambda match: "None" if match[1] == "nan" else match[0], source)
    try:
        return list(from_text(json.dumps(ast.literal_eval(source))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError("it holds a list that is cut short, or is not JSON or Python") from None
