"""Check the values of options, with messages that name the flag to change."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from eagle.errors import EagleError, require


def flag(name: str) -> str:
    """Return the flag for an option's Python name: `top_p` becomes `--top-p`."""
    return "--" + name.replace("_", "-")


def check_range(options: object, names: str, low: float, high: float = math.inf) -> None:
    """Check that some fields of `options` are finite and lie from `low` to `high`, inclusive.

    `names` lists the fields, separated by spaces. A field that is None is not checked.
    """
    bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    for name in names.split():
        value = getattr(options, name)
        if value is None:
            continue
        is_in_range = low <= value <= high and value != math.inf
        require(is_in_range, f"{flag(name)} must be {bounds}, not {value}")


def check_ids(tokens: Iterable[int], vocab_size: int) -> None:
    """Check that every token id is in the vocabulary."""
    for token in tokens:
        require(
            0 <= token < vocab_size, f"token id {token} is outside the vocabulary of {vocab_size}"
        )


def json_object(text: str | None, option: str) -> dict[str, Any]:
    """Parse the value of an option that holds a JSON object. No value gives an empty dict."""
    if not text:
        return {}
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{flag(option)} is not valid JSON: {error}") from None
    require(isinstance(values, Mapping), f"{flag(option)} must be a JSON object")
    return dict(values)


def template_variables(text: str | None) -> dict[str, Any]:
    """Parse the value of --chat-template-kwargs into variables for the chat template."""
    return json_object(text, "chat_template_kwargs")
