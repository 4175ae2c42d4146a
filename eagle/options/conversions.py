"""Convert the value of a sampling option to the plain Python type that its field declares.

A caller may give numpy's numbers, a list in place of a tuple, or a single stop string. Each
function raises `TypeError` or `ValueError` for a value that it cannot convert.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, require
from eagle.utils.files import read_text

MAX_SCHEMA_CHARACTERS = 2**20

Conversion = Callable[[Any], object]


def to_float(value: Any) -> float:
    """Convert a number. Strings and booleans are refused, although `float` would take them."""
    if isinstance(value, str | bytes | bool):
        raise TypeError
    return float(value)


def to_int(value: Any) -> int:
    """Convert a whole number of any numeric type, such as 3.0."""
    if not to_float(value).is_integer():
        raise ValueError
    return int(value)


def to_token_ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    return tuple(to_int(token) for token in value)


def to_token_sequences(value: Any) -> tuple[tuple[int, ...], ...]:
    if not value:
        return ()
    return tuple(to_token_ids(sequence) for sequence in value)


def to_strings(value: Any) -> tuple[str, ...]:
    """Convert a collection of strings, or a single string, into a tuple of strings."""
    if value is None:
        return ()
    strings = [value] if isinstance(value, str) else list(value)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError
    return tuple(str(string) for string in strings)


def to_logit_biases(value: Any) -> tuple[tuple[int, float], ...]:
    """Convert a mapping from token ids to biases, or a list of such pairs, into pairs."""
    if not value:
        return ()
    pairs = value.items() if isinstance(value, Mapping) else value
    return tuple((to_int(token), to_float(bias)) for token, bias in pairs)


def to_schema_text(value: Any) -> str:
    """Return the text of a JSON schema that is given as a dict, as text, or as a file's path."""
    source = "--json-schema"
    if isinstance(value, Mapping):
        text = json.dumps(value, allow_nan=False)
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        text = value
    else:
        source = os.fspath(value)
        text = read_text(Path(value))
    require(
        len(text) <= MAX_SCHEMA_CHARACTERS,
        f"{source} is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters",
    )

    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{source} is not valid JSON: {error}") from None
    require(isinstance(schema, dict), f"{source} must hold a JSON schema, which is an object")
    return json.dumps(schema)


def or_none(convert: Conversion) -> Conversion:
    """Return a conversion that leaves None as it is, and gives any other value to `convert`."""
    return lambda value: None if value is None else convert(value)
