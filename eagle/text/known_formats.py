"""Read `known_formats.toml`, which lists answer formats that no chat template reveals.

A format gives the *marks*, such as `<think>`, that delimit a model's reasoning (its *thought*) and
its tool calls. This module does not import transformers, so that `eagle stats` can check quickly
for marks.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

# These marks are assumed for a model that gives no sign of any others.
USUAL_THOUGHT_OPENING = "<think>"
USUAL_THOUGHT_CLOSING = "</think>"


class KnownFormat(NamedTuple):
    """How one family of models marks its answers."""

    signs: list[str]
    """Texts that identify the family, when found in a chat template, a vocabulary or an answer."""
    fields: dict[str, dict[str, Any]]
    """How transformers' parser finds each part of an answer, as the `fields` of a response
    template. An example is `{"reasoning_content": {"open_pattern": ..., "close_pattern": ...}}`."""
    thought_closing: str = ""
    """The text that ends a thought and starts the reply. It is empty if no thought is described."""


def formats_shown_by(text: str) -> list[KnownFormat]:
    """Return the known formats that `text` reveals, by containing one of their `signs`.

    A sign is any string that identifies a format.
    """
    return [known for known in _known_formats() if any(sign in text for sign in known.signs)]


@cache
def _known_formats() -> list[KnownFormat]:
    text = files("eagle.text").joinpath("known_formats.toml").read_text(encoding="utf-8")
    return [KnownFormat(**table) for table in tomllib.loads(text).values()]
