"""Judge an answer against a reference. Nothing that a model wrote is ever run as code.

A scorer is a function of (answer, reference). It returns a score, of which 1 is right, or else a
`Score`. It returns None if it cannot judge that reference.
"""

import math
import re
import threading
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from eagle import registry
from eagle.errors import require
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.sets import PUBLIC_SETS

_NUMBER = re.compile(r"\s*[-+]?\$?(\d[\d,]*\.?\d*|\.\d+)(/\d+|%)?\.?\s*")
_MATHEMATICS = re.compile(r"####|\\(boxed|d?frac|sqrt|pi)\b|^\s*\$[^$]+\$\s*$")
_END_OF_THOUGHT = re.compile(r"</think>|\[/THINK\]|<channel\|>")
_READ_CHARACTERS = 4000  # A number is looked for in this much of an answer's end.
_SECONDS = 5


class Score(NamedTuple):
    earned: float
    possible: float = 1.0


Scorer = Callable[[str, Any], Score | float | None]


def exact(answer: str, reference: Any) -> float:
    """Case, spaces, and quotes or a full stop around the text do not count."""

    def plain(text: str) -> str:
        spaced = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        return spaced.strip("\"'`*").removesuffix(".").strip("\"'`*")

    return float(plain(answer) in map(plain, _alternatives(reference)))


def number(answer: str, reference: Any) -> float | None:
    """math-verify finds the answer's final number or expression, and compares it by value."""
    answer = answer[-_READ_CHARACTERS:]
    verdicts = {_equals(answer, each) for each in _alternatives(reference)} - {None}
    return float(any(verdicts)) if verdicts else None


def wer(answer: str, reference: Any) -> Score | None:
    """Each word of the reference is a point, and each error costs one: 1 - the word error rate."""
    said, wanted = _words(answer), [_words(each) for each in _alternatives(reference)]
    scores = [Score(len(each) - edit_distance(said, each), len(each)) for each in wanted if each]
    return max(scores, key=lambda each: each.earned / each.possible, default=None)


def edit_distance(ours: list[str], theirs: list[str]) -> int:
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        above, row = row, [count]
        for place, other in enumerate(theirs):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def scorer_name(name: str, first: AnswerLine) -> str:
    """Under `auto`, a run on speech gets the word error rate."""
    is_speech = first.script and "audio" in first.script.variables
    return "wer" if name == "auto" and is_speech else name


def score_turn(name: str, line: AnswerLine, answer: str, reference: Any) -> Score | None:
    """A thought is not part of the answer."""
    if reference in (None, "", []):
        return None
    answer = _END_OF_THOUGHT.split(answer)[-1]
    if (name := scorer_name(name, line)) == "auto":
        texts = _alternatives(reference)
        is_number = all(_NUMBER.fullmatch(each) or _MATHEMATICS.search(each) for each in texts)
        # The public sets' other references are summaries, code and explanations.
        if not is_number and line.bench_name in PUBLIC_SETS:
            return None
        name = "number" if is_number else "exact"
    found = _find(registry.identity(name), name)(answer, reference)
    if found is None:
        return None
    score = found if isinstance(found, tuple) else (found, 1.0)
    require(
        len(score) == 2 and all(_is_finite(each) for each in score) and score[1] > 0,
        f"--scorer {name} returned {found!r:.60}, but it must return a finite number, a pair of "
        "the points earned and the points possible, or None",
    )
    return Score(*map(float, score))


def _is_finite(value: Any) -> bool:
    return (isinstance(value, Real) or hasattr(value, "item")) and math.isfinite(value)


@lru_cache(16)
def _find(identity: object, name: str) -> Scorer:
    return registry.build_function("scorer", name, "answer", "reference")


@lru_cache(2**12)
def _equals(answer: str, reference: str) -> bool | None:
    from math_verify import parse, verify

    # Its limit on time is a signal, which only the main thread can have.
    seconds: Any = _SECONDS if threading.current_thread() is threading.main_thread() else None
    reference = reference.rpartition("####")[2].strip()
    is_bare = "$" not in reference and "boxed" not in reference and "\\" in reference
    gold = parse(f"${reference}$" if is_bare else reference, parsing_timeout=seconds)
    found = parse(answer, parsing_timeout=seconds)
    return bool(verify(gold, found, timeout_seconds=seconds)) if gold else None


def _alternatives(reference: Any) -> list[str]:
    return list(map(str, reference if isinstance(reference, list) else [reference]))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['\u2019]\w+)*", unicodedata.normalize("NFKC", text).casefold())
