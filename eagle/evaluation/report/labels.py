"""Fit names of any length and in any script into a plot.

A label's budget is a width in points, because a count of characters says little: a Chinese
character is drawn four times as wide as an i. A text that is too wide is first wrapped. If it is
still too long, its middle is cut out, but never the part that tells it from the other labels.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, takewhile

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from eagle.utils.sequences import common_prefix_length

FONT_SIZE = 9
_FONT = FontProperties(family=["DejaVu Sans"], size=FONT_SIZE)
_ELLIPSIS = "…"
_LINE_FILL = 0.85  # Wrapping at spaces leaves the end of a line empty.
_LEAD_IN = 4  # The characters that are kept before the first one in which two texts differ.
_BREAKS_AFTER = " -/"


@contextmanager
def missing_glyphs_allowed() -> Iterator[None]:
    """The browser draws the text with its own fonts, so matplotlib need not have every glyph."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def drawn_width(label: str) -> float:
    """Return the width of a label's widest line, in points."""
    return max(sum(map(_character_width, line)) for line in label.split("\n"))


def line_count(label: str) -> int:
    return label.count("\n") + 1


def fitted_labels(texts: Sequence[str], width: float, lines: int = 1) -> list[str]:
    """Return a distinct label for each text, at most `width` wide and of about `lines` lines."""
    texts = ["".join(char if char.isprintable() else " " for char in text) for text in texts]
    budget = width if lines == 1 else width * lines * _LINE_FILL
    labels = _distinct_excerpts(texts, budget)
    if len(set(labels)) < len(labels):
        budget -= drawn_width(f"{len(texts)}: ")
        labels = [f"{n}: {_excerpt(text, 0, budget)}" for n, text in enumerate(texts, 1)]
    return [wrapped(label, width) for label in labels]


def wrapped(text: str, width: float) -> str:
    """Break a text into lines. A word is split only if it does not fit a line of its own."""
    lines = []
    while (end := max(1, _fitting_length(text, width))) < len(text):
        word_start = 1 + max(text.rfind(char, 0, end + 1) for char in _BREAKS_AFTER)
        word = re.split(f"[{re.escape(_BREAKS_AFTER)}]", text[word_start:], maxsplit=1)[0]
        if 0 < word_start <= end and _fits(word, width):
            end = word_start
        lines.append(text[:end].rstrip())
        text = text[end:].lstrip()
    return "\n".join([*lines, text])


def _distinct_excerpts(texts: Sequence[str], budget: float) -> list[str]:
    """Shorten each text. Those that would become equal begin shortly before they differ."""
    excerpts = [_excerpt(text, 0, budget) for text in texts]
    distinct = []
    for number, text in enumerate(texts):
        shared_lengths = [
            common_prefix_length(text, other)
            for place, other in enumerate(texts)
            if place != number and excerpts[place] == excerpts[number]
        ]
        start = max(0, max(shared_lengths, default=0) - _LEAD_IN)
        distinct.append(_excerpt(text, start, budget))
    return distinct


def _excerpt(text: str, start: int, budget: float) -> str:
    """Keep the text from `start` on, and its end, which holds marks such as (lossy)."""
    if _fits(text, budget):
        return text
    if start:
        text = _ELLIPSIS + text[start:]
    if _fits(text, budget):
        return text
    head = text[: _fitting_length(text, budget / 2)] + _ELLIPSIS
    tail_length = _fitting_length(text[::-1], budget - drawn_width(head))
    return head + text[len(text) - tail_length :]


def _fits(text: str, width: float) -> bool:
    return _fitting_length(text, width) == len(text)


def _fitting_length(text: str, width: float) -> int:
    """Return how many of a text's first characters fit into `width`."""
    ends = accumulate(map(_character_width, text))
    return sum(1 for _ in takewhile(lambda end: end <= width, ends))


@cache
def _character_width(char: str) -> float:
    """Measure between two bars, so that the blank on each side of the character counts."""
    with missing_glyphs_allowed():
        with_it, *_ = text_to_path.get_text_width_height_descent(f"|{char}|", _FONT, ismath=False)
        without_it, *_ = text_to_path.get_text_width_height_descent("||", _FONT, ismath=False)
    return max(0.0, float(with_it - without_it))
