"""Fit names of any length and in any script into a plot.

A label's room is measured in points, because a count of characters says little: a Chinese character
is drawn four times as wide as an i. A text that is too wide is wrapped onto several lines. If the
wrapped text still does not fit, its middle is cut out. The part that distinguishes the text from
other labels is never cut.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from eagle.utils.sequences import common_prefix_length

FONT_SIZE = 9
_FONT = FontProperties(family=["DejaVu Sans"], size=FONT_SIZE)
_ELLIPSIS = "…"
_LINE_FILL = 0.85  # A wrapped text fills about this share of each line, since it breaks at words.
# If a label's start is cut off, this many characters are kept before the point where it differs
# from a similar label.
_SHARED_CHARACTERS_KEPT = 4
_BREAK_CHARACTERS = " -/"  # A line may break after any of these.


@contextmanager
def missing_glyphs_allowed() -> Iterator[None]:
    """Silence matplotlib's warnings about missing glyphs.

    They do not matter, because a browser draws the SVG's text with its own fonts.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def drawn_width(label: str) -> float:
    """Return the width of a label's widest line, in points."""
    return max(sum(map(_character_width, line)) for line in label.split("\n"))


def line_count(label: str) -> int:
    return label.count("\n") + 1


def fitted_labels(texts: Sequence[str], width: float, lines: int = 1) -> list[str]:
    """Return a distinct label for each text, at most `width` points wide and about `lines` high."""
    texts = [_printable(text) for text in texts]
    total_width = width if lines == 1 else width * lines * _LINE_FILL
    labels = _distinct_excerpts(texts, total_width)

    if len(set(labels)) < len(labels):  # Some shortened labels are still equal, so number them all.
        total_width -= drawn_width(f"{len(texts)}: ")
        labels = [
            f"{number}: {_excerpt(text, total_width)}" for number, text in enumerate(texts, start=1)
        ]
    return [wrapped(label, width) for label in labels]


def wrapped(text: str, width: float) -> str:
    """Break a text into lines of `width` points. A word is split only if it fills a whole line."""
    lines: list[str] = []
    while True:
        line_end = max(1, _fitting_length(text, width))
        if line_end >= len(text):
            return "\n".join([*lines, text])

        # If the line would end inside a word, move that word to the next line.
        last_break = max(text.rfind(character, 0, line_end + 1) for character in _BREAK_CHARACTERS)
        word_start = last_break + 1
        word = re.split(f"[{re.escape(_BREAK_CHARACTERS)}]", text[word_start:], maxsplit=1)[0]
        if 0 < word_start <= line_end and _fits(word, width):
            line_end = word_start

        lines.append(text[:line_end].rstrip())
        text = text[line_end:].lstrip()


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _distinct_excerpts(texts: Sequence[str], width: float) -> list[str]:
    """Shorten each text to `width`.

    If some texts would then look equal, each is shown from just before the point where they differ.
    """
    plain_excerpts = [_excerpt(text, width) for text in texts]
    excerpts = []
    for index, text in enumerate(texts):
        lookalikes = [
            other
            for other_index, other in enumerate(texts)
            if other_index != index and plain_excerpts[other_index] == plain_excerpts[index]
        ]
        shared_length = max((common_prefix_length(text, other) for other in lookalikes), default=0)
        start = max(0, shared_length - _SHARED_CHARACTERS_KEPT)
        excerpts.append(_excerpt(text, width, start))
    return excerpts


def _excerpt(text: str, width: float, start: int = 0) -> str:
    """Shorten a text that is wider than `width`, first by dropping what comes before `start`.

    If that is not enough, the middle is cut out. The end always stays, because it holds caveats
    such as (lossy).
    """
    if _fits(text, width):
        return text
    if start:
        text = _ELLIPSIS + text[start:]
    if _fits(text, width):
        return text
    beginning = text[: _fitting_length(text, width / 2)] + _ELLIPSIS
    end_length = _fitting_length(text[::-1], width - drawn_width(beginning))
    return beginning + text[len(text) - end_length :]


def _fits(text: str, width: float) -> bool:
    return _fitting_length(text, width) == len(text)


def _fitting_length(text: str, width: float) -> int:
    """Return how many of a text's first characters fit into `width`."""
    used_width = 0.0
    for index, character in enumerate(text):
        used_width += _character_width(character)
        if used_width > width:
            return index
    return len(text)


@cache
def _character_width(character: str) -> float:
    """Return a character's width in points, including the spacing on each side of it.

    matplotlib measures only the visible strokes. So the character is put between two `|`
    characters, whose own width is then subtracted.
    """
    return max(0.0, _ink_width(f"|{character}|") - _ink_width("||"))


def _ink_width(text: str) -> float:
    with missing_glyphs_allowed():
        width, _, _ = text_to_path.get_text_width_height_descent(text, _FONT, ismath=False)
    return float(width)
