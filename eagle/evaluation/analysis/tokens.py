"""What became of each token of an answer, and of each draft that the target judged."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from eagle.errors import require
from eagle.evaluation.answers.schema import AnswerLine, Trace, Turn

_REJECTIONS = ("outside_vocabulary", "not_among_children", "pruned")
_SPECIAL = re.compile(r"<[|/]?[\w\u2581|\uff5c]+[|]?>|\[/?[A-Z_]+\]")


class Token(NamedTuple):
    """docs/how-to/analysis.md defines these columns."""

    position: int
    context: int
    token_id: int
    text: str | None
    token_class: str | None
    round: int | None
    accepted: bool
    rejected: bool
    drafter: str | None
    rank: int | None
    draft_probability: float | None


def turns_with_ids(answer: AnswerLine, file: object) -> Iterator[tuple[int, int, Turn]]:
    """Yield each turn after the numbers of its choice and of itself."""
    for index, choice in enumerate(answer.choices):
        require(
            choice.per_turn is not None,
            f"{file} holds no token ids; answer its questions with `eagle eval`",
        )
        yield from ((index, number, turn) for number, turn in enumerate(choice.per_turn or ()))


def tokens_of(turn: Turn, drafter: str | None) -> Iterator[Token]:
    """`drafter` is the run's, for a turn that does not name the source of each token."""
    texts, rounds = turn.token_texts, turn.rounds

    def token(position: int, *outcome: object) -> Token:
        text = texts and texts[position]
        kind = texts and class_of(texts[position], texts[position - 1] if position else "")
        context = (turn.prompt_tokens or 0) + position
        return Token(position, context, turn.token_ids[position], text, kind, *outcome)  # type: ignore[arg-type]

    yield token(0, None, False, False, None, None, None)
    position = 1
    for number, length in enumerate(turn.accept_lengths):
        accepted, trace = rounds.accepted[number], turn.trees and turn.trees[number]
        sources = dict(enumerate(rounds.sources[number])) if rounds.sources else {}
        places = dict(enumerate(_places(trace))) if trace else {}
        is_rejection = bool(rounds.ended_by) and (rounds.ended_by or [])[number] in _REJECTIONS
        for depth in range(length):
            if depth < accepted:
                own = sources.get(depth, drafter), *places.get(depth, (None, None))
                yield token(position + depth, number + 1, True, False, *own)
            else:
                yield token(position + depth, number + 1, False, is_rejection, None, None, None)
        position += length


def class_of(text: str, before: str) -> str:
    """`before` is the text of the token before it."""
    bare = text.strip()
    if not text:  # Its bytes are part of a character that a later token ends.
        return "continuation"
    if not bare:
        return "whitespace"
    if _SPECIAL.fullmatch(bare):
        return "special"
    if any(map(str.isalpha, bare)):
        return "continuation" if text[0].isalpha() and before[-1:].isalpha() else "word"
    return "number" if any(map(str.isdigit, bare)) else "punctuation"


def judged_drafts(turn: Turn) -> Iterator[tuple[float, bool]]:
    """Yield the probability of each draft whose parent was accepted, and whether it was too."""
    for number, trace in enumerate(turn.trees or ()):
        is_stopped = turn.rounds.accepted[number] == turn.accept_lengths[number]
        reached, kept = set(trace.path[: -1 if is_stopped else None]), set(trace.path)
        for node, probability in enumerate(_own_probabilities(trace)):
            if node and trace.parents[node] in reached:
                yield probability, node in kept


def _places(trace: Trace) -> Iterator[tuple[int, float]]:
    """Yield each accepted node's rank among its siblings, and its probability."""
    if own := _own_probabilities(trace):
        for parent, node in pairwise(trace.path):
            siblings = (n for n, each in enumerate(trace.parents) if n and each == parent)
            yield sum(own[n] > own[node] for n in siblings), own[node]


def _own_probabilities(trace: Trace) -> list[float]:
    given = trace.probabilities or []
    if trace.conditional or not given:
        return given
    return [p / (given[parent] or 1) for p, parent in zip(given, trace.parents, strict=True)]
