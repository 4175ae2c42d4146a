"""Read `known_formats.toml`. This file does not import transformers, so it loads quickly."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

# A model that gives no sign of another form may still write its thought between these.
USUAL_THOUGHT_OPENING = "<think>"
USUAL_THOUGHT_CLOSING = "</think>"


class KnownFormat(NamedTuple):
    signs: list[str]
    fields: dict[str, dict[str, Any]]
    thought_closing: str = ""


def formats_shown_by(text: str) -> list[KnownFormat]:
    """Return the known formats that have a sign in `text`."""
    return [known for known in _known_formats() if any(sign in text for sign in known.signs)]


@cache
def _known_formats() -> list[KnownFormat]:
    text = files("eagle.text").joinpath("known_formats.toml").read_text(encoding="utf-8")
    return [KnownFormat(**table) for table in tomllib.loads(text).values()]
