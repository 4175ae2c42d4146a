"""Read a list out of a table's cell, as JSON, pandas or numpy writes it.

The same two turns may be stored as `["a", "b"]`, as `['a', 'b']` or as `['a' 'b']`.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from eagle.utils.records import from_text

# A cell counts as a list only if its first item is a string, an object, a number or a boolean. That
# rules out a prompt such as "[INST] hi [/INST]".
_LIST = re.compile(r"""\s*\[\s*(["'{]|-?\d|True|False).*\]\s*""", re.DOTALL)
# `_END_OF_A_VALUE` matches the last token of a list's item: a quoted string, a closing bracket, a
# word or a number.
_END_OF_A_VALUE = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]]|[\w.]++"""
# The group `gap` matches the spaces between two items that have no comma between them.
_VALUE_AND_GAP = re.compile(
    rf"""(?P<value>{_END_OF_A_VALUE})(?P<gap>\s+(?=["'{{\[\w-]))?""", re.DOTALL
)


def looks_like_a_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def list_in(cell: str) -> list[Any]:
    """Return the list that a cell holds. Raise a ValueError if that list is broken or cut short."""
    with suppress(json.JSONDecodeError):
        return list(from_text(cell))

    python_source = _VALUE_AND_GAP.sub(_add_missing_comma, cell.strip())
    python_source = _VALUE_AND_GAP.sub(_replace_nan, python_source)
    try:
        value = ast.literal_eval(python_source)
        # Passing through JSON rejects what a record cannot hold, such as numpy's "..." or a set.
        return list(from_text(json.dumps(value)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError("it holds a list that is cut short, or is not JSON or Python") from None


def _add_missing_comma(match: re.Match[str]) -> str:
    """Add the comma that numpy leaves out. Python would join ['a' 'b'] into one string."""
    if match["gap"]:
        return match["value"] + ","
    return match["value"]


def _replace_nan(match: re.Match[str]) -> str:
    """Replace nan with None. pandas writes a missing item as nan, which is no Python literal."""
    if match["value"] == "nan":
        return "None"
    return match[0]
