"""The scorers, which judge an answer against a reference. Nothing that a model wrote is run.

A scorer is a function of (answer, reference). The answer is the content of one turn as plain text,
without any thought. The reference is a value from the question file, or a list of alternatives.
A scorer returns a number, of which 1 means right, or else a `Score`. It returns None if it cannot
judge that reference. judging.py applies the scorers to an answer file.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from eagle.evaluation.analysis.choices import option_of_reference, picked_option
from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in, without_text_commands
from eagle.evaluation.analysis.mathematics import has_the_value


class Score(NamedTuple):
    earned: float
    possible: float = 1.0


Scorer = Callable[[str, Any], Score | float | None]


def exact(answer: str, reference: Any) -> float:
    """The answer, or the final answer that it marks, must be the reference's text.

    Case, spaces, and quotes or a full stop around the text do not count.
    """
    candidates = [
        answer,
        after_hashes(answer) or answer,
        *map(without_text_commands, boxes_in(answer)[-1:]),
    ]
    accepted = {_normalized(after_hashes(text) or text) for text in alternatives(reference)}
    return float(any(_normalized(candidate) in accepted for candidate in candidates))


def number(answer: str, reference: Any) -> float | None:
    """The answer's final number or formula must have the reference's value."""
    verdicts = {has_the_value(answer, text) for text in alternatives(reference)} - {None}
    if not verdicts:
        return None
    # A name such as "F-16" or "1990s" passes for a formula, so its own text is always right.
    return float(any(verdicts) or exact(answer, reference))


def choice(answer: str, reference: Any) -> float | None:
    """The answer must pick the option whose letter is the reference."""
    right_options = {option_of_reference(text) for text in alternatives(reference)} - {None}
    if not right_options:
        return None
    return float(picked_option(answer) in right_options)


def wer(answer: str, reference: Any) -> Score | None:
    """Each word of the reference is a point, and each error costs one: 1 - the word error rate."""
    answer_words = _words(answer)
    scores = [
        Score(len(words) - edit_distance(answer_words, words), len(words))
        for words in map(_words, alternatives(reference))
        if words
    ]
    return max(scores, key=lambda score: score.earned / score.possible, default=None)


def edit_distance(ours: list[str], theirs: list[str]) -> int:
    """Return the fewest insertions, deletions and substitutions that make the two lists equal."""
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        above = row
        row = [count]
        for place, other in enumerate(theirs):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def alternatives(reference: Any) -> list[str]:
    """Return the texts of all the right answers. A blank alternative is not one."""
    listed = reference if isinstance(reference, list) else [reference]
    return [str(value) for value in listed if value is not None and str(value).strip()]


def _normalized(text: str) -> str:
    spaced = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return spaced.strip("\"'`*").removesuffix(".").strip("\"'`*")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['\u2019]\w+)*", unicodedata.normalize("NFKC", text).casefold())
