"""Compare rendered texts piece by piece, so that a comparison never ends inside a tag or a word."""

import re

from eagle.utils.sequences import common_prefix_length

TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
# While a pattern may yet match, the parser searches the held text again at every token. So the
# whitespace before the first mark is bounded, or many blank lines would take quadratic time.
ANSWER_START = r"\A\s{0,16}"
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def pieces_of(text: str) -> list[str]:
    """Split a text into tags, words and single characters."""
    return _PIECE.findall(text)


def first_piece(text: str) -> str:
    """Return the tag or the word that starts a text."""
    return next(iter(pieces_of(text.strip())), "")


def shared_pieces(first: str, second: str) -> int:
    """Return the number of characters in the pieces that start both texts."""
    pieces = pieces_of(first)
    shared = common_prefix_length(pieces, pieces_of(second))
    return len("".join(pieces[:shared]))


def loose_pattern(mark: str) -> str:
    """Return a regular expression for a mark, with any whitespace between its pieces."""
    visible = [piece for piece in pieces_of(mark) if not piece.isspace()]
    return r"\s*".join(map(re.escape, visible))
