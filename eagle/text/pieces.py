"""Compare rendered texts piece by piece, so that a comparison never ends inside a tag or a word.

A *tag* is a text in brackets with no spaces, such as `<think>` or `[INST]`. A *piece* is a tag, a
word, or any other single character.
"""

import re

from eagle.utils.sequences import common_prefix_length

TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
# This pattern matches the start of an answer, with any whitespace there. The whitespace is limited
# to 16 characters. As long as a pattern may still match, transformers' parser searches all its
# buffered text again at every token. Without the limit, many blank lines would take quadratic time.
ANSWER_START = r"\A\s{0,16}"
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def pieces_of(text: str) -> list[str]:
    """Split a text into tags, words and single characters."""
    return _PIECE.findall(text)


def first_piece(text: str) -> str:
    """Return a text's first tag, word or character, ignoring whitespace. A blank text gives ""."""
    pieces = pieces_of(text.strip())
    return pieces[0] if pieces else ""


def last_piece(text: str) -> str:
    """Return a text's last tag, word or character, ignoring whitespace. A blank text gives ""."""
    pieces = pieces_of(text.strip())
    return pieces[-1] if pieces else ""


def shared_prefix_characters(first: str, second: str) -> int:
    """Count the characters in two texts' common prefix, cut back to split no tag or word."""
    first_pieces = pieces_of(first)
    shared_count = common_prefix_length(first_pieces, pieces_of(second))
    return len("".join(first_pieces[:shared_count]))


def loose_pattern(mark: str) -> str:
    """Return a regular expression that matches `mark`, with any whitespace between its pieces."""
    escaped_pieces = [re.escape(piece) for piece in pieces_of(mark) if not piece.isspace()]
    return r"\s*".join(escaped_pieces)
