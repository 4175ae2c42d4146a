"""The scorers, which judge an answer against a reference. No answer is ever run as code.

A scorer is a function of (answer, reference). The answer is the content of one turn as plain text,
without the model's thinking. The reference is the correct answer from the question file, or a list
of correct answers. A scorer returns either a `Score` or a number, where 1 means fully right. It
returns None if it cannot judge that reference. judging.py applies the scorers to an answer file.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from eagle.evaluation.analysis.choices import option_of_reference, picked_option
from eagle.evaluation.analysis.final_answer import after_hashes, boxes_in, without_text_commands
from eagle.evaluation.analysis.mathematics import has_the_value

_QUOTES = "\"'`*"  # Markdown's ` and * count as quotes too.


class Score(NamedTuple):
    """The points that an answer earned, and the most points that it could have earned."""

    earned: float
    possible: float = 1.0


Scorer = Callable[[str, Any], Score | float | None]


def exact(answer: str, reference: Any) -> float:
    """Return 1 if the whole answer, or its final answer in a box or after ####, is the reference.

    Case, spaces, and quotes or a full stop around the text are ignored.
    """
    candidates = [answer, after_hashes(answer) or answer]
    boxes = boxes_in(answer)
    if boxes:
        candidates.append(without_text_commands(boxes[-1]))
    accepted = {_normalized(after_hashes(text) or text) for text in alternatives(reference)}
    return float(any(_normalized(candidate) in accepted for candidate in candidates))


def number(answer: str, reference: Any) -> float | None:
    """Return 1 if the answer's final number or formula has the same value as the reference."""
    verdicts = {has_the_value(answer, text) for text in alternatives(reference)} - {None}
    if not verdicts:
        return None
    # A name such as "F-16" or "1990s" looks like a formula, so an exact match counts as well.
    return float(any(verdicts) or exact(answer, reference))


def choice(answer: str, reference: Any) -> float | None:
    """Return 1 if the answer picks the multiple-choice option whose letter is the reference."""
    right_options = {option_of_reference(text) for text in alternatives(reference)} - {None}
    if not right_options:
        return None
    return float(picked_option(answer) in right_options)


def wer(answer: str, reference: Any) -> Score | None:
    """Score a transcript by its words, so that the accuracy is 1 minus the word error rate.

    Each word of the reference is worth a point, and each inserted, deleted or substituted word
    costs a point. If there are several alternative references, the best score counts.
    """
    answer_words = _words(answer)
    scores = []
    for text in alternatives(reference):
        reference_words = _words(text)
        if reference_words:
            errors = edit_distance(answer_words, reference_words)
            scores.append(Score(len(reference_words) - errors, len(reference_words)))
    return max(scores, key=lambda score: score.earned / score.possible, default=None)


def edit_distance(first: list[str], second: list[str]) -> int:
    """Return the fewest insertions, deletions and substitutions that make the two lists equal."""
    # `distances[n]` is the distance from the words of `first` seen so far to `second[:n]`.
    distances = list(range(len(second) + 1))
    for num_words, word in enumerate(first, start=1):
        previous = distances
        distances = [num_words]
        for index, other_word in enumerate(second):
            substitution = previous[index] if word == other_word else previous[index] + 1
            deletion = previous[index + 1] + 1
            insertion = distances[index] + 1
            distances.append(min(substitution, deletion, insertion))
    return distances[-1]


def alternatives(reference: Any) -> list[str]:
    """Return the text of each right answer that a reference lists, leaving out blank ones."""
    listed = reference if isinstance(reference, list) else [reference]
    return [str(value) for value in listed if value is not None and str(value).strip()]


def _normalized(text: str) -> str:
    """Return a text in lower case, with single spaces, and without quotes or a final full stop."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    single_spaced = " ".join(folded.split())
    return single_spaced.strip(_QUOTES).removesuffix(".").strip(_QUOTES)


def _words(text: str) -> list[str]:
    """Return a text's words in lower case. An apostrophe inside a word is part of the word."""
    return re.findall(r"\w+(?:['\u2019]\w+)*", unicodedata.normalize("NFKC", text).casefold())
