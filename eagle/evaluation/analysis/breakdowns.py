"""Acceptance by context, by position, by token and by the drafter's confidence.

A token limit cuts short the last round of an answer, and it does so at the same position in every
answer. Tau would seem to fall there. Leaving out only the rounds that were cut would not cure that,
because the long rounds are the ones that get cut. So tau by position and by context leaves out
every round that began near enough to the limit to be cut, whatever became of it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from eagle.core.records import CUT_REASONS
from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.analysis.tokens import judged_drafts, tokens_of, turns_with_ids
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Turn

BREAKDOWNS = ("context", "position", "token", "confidence")
_FIRST_SPAN = {"context": 64, "position": 16}  # Each later span ends at twice its start.
_MOST_REJECTED, _CONFIDENCE_BINS = 20, 10
Figures = dict[str, Any]


def breakdowns(
    path: Path,
    turns: Mapping[str, Collection[int]],
    by: Collection[str],
    longest_round: int,
    *,
    required: bool,
) -> Figures:
    """`turns` holds the turns that count, by question id. Unless `required`, some may be empty.

    `longest_round` is the most tokens that one of their rounds emitted.
    """
    counts = _Counts()
    reader = AnswerReader(path)
    for answer in reader:
        if not required and answer.choices[0].per_turn is None:
            break
        key = str(answer.question_id)
        for _, number, turn in turns_with_ids(answer, path):
            if number in turns.get(key, ()):
                last_start = _token_limit(answer, turn) - _room_needed(answer, longest_round)
                counts.add_rounds(key, turn, last_start)
                counts.add_tokens(turn, by)
    require(
        not required or "confidence" not in by or counts.drafts,
        f"{path} holds no traced drafts; run `eagle eval` again with --trace-trees, or "
        f"`eagle replay {path} --trace-trees`",
    )
    found: Figures = {f"per_{axis}": counts.per_span(axis) for axis in _FIRST_SPAN if axis in by}
    if found:
        found["rounds_near_limit"] = counts.rounds_near_limit
    if "token" in by:
        rejected = counts.rejected_tokens()
        found["per_class"] = counts.per_class()
        found["most_rejected"] = rejected[:_MOST_REJECTED]
        found["all_rejected"] = rejected
    if "confidence" in by:
        found |= counts.calibration()
    return found


def _token_limit(answer: AnswerLine, turn: Turn) -> float:
    """Return the most tokens that a turn was allowed."""
    if turn.stop_reason in CUT_REASONS:
        return len(turn.token_ids)
    limit = (turn.sampling or answer.options).get("max_new_tokens")
    return limit if isinstance(limit, int) else math.inf


def _room_needed(answer: AnswerLine, longest_round: int) -> int:
    """Return how many tokens must be left before the limit for a round not to be cut.

    A round emits at most a token for each level, and the target's own. Some trees allow far more
    levels than they ever use. For those it is enough that no round of the file would have filled
    the room.
    """
    return min(answer.levels, longest_round) + 1


class _Counts:
    def __init__(self) -> None:
        # For each axis and span, these hold each question's rounds and tokens.
        self._spans = defaultdict[tuple[str, int], dict[str, list[int]]](dict)
        self._classes = defaultdict[str, Counter[str]](Counter)
        self._tokens = defaultdict[int, Counter[str]](Counter)
        self._texts: dict[int, str | None] = {}
        self.drafts = defaultdict[int, Counter[str]](Counter)
        self.rounds_near_limit = 0

    def add_rounds(self, question: str, turn: Turn, last_start: float) -> None:
        """A round belongs to the span of its first token. One after `last_start` has no span."""
        starts = accumulate(turn.accept_lengths, initial=1)
        for position, length in zip(starts, turn.accept_lengths, strict=False):
            if position > last_start:
                self.rounds_near_limit += 1
                continue
            for axis, offset in (("position", 0), ("context", turn.prompt_tokens or 0)):
                span = ((position + offset) // _FIRST_SPAN[axis]).bit_length()
                rounds_and_tokens = self._spans[axis, span].setdefault(question, [0, 0])
                rounds_and_tokens[0] += 1
                rounds_and_tokens[1] += length

    def add_tokens(self, turn: Turn, by: Collection[str]) -> None:
        for token in tokens_of(turn, None) if "token" in by else ():
            if token.round:
                outcome = {"tokens": 1, "accepted": token.accepted, "rejected": token.rejected}
                self._classes[token.token_class or "unknown"].update(outcome)
                self._tokens[token.token_id].update(outcome)
                self._texts[token.token_id] = token.text
        for probability, accepted in judged_drafts(turn) if "confidence" in by else ():
            own_bin = self.drafts[min(int(probability * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]
            own_bin.update({"drafts": 1, "probability": probability, "accepted": accepted})

    def per_span(self, axis: str) -> list[Figures]:
        found = []
        for span in sorted(span for name, span in self._spans if name == axis):
            questions = [
                Totals(n, None, rounds, n) for rounds, n in self._spans[axis, span].values()
            ]
            whole, end = pool(questions), _FIRST_SPAN[axis] << span
            drawn = resample(questions)[0].tau if len(questions) > 1 else None
            found.append(
                {
                    "start": end // 2 if span else 0,
                    "end": end,
                    "questions": len(questions),
                    "rounds": whole.rounds,
                    "tau": whole.tau,
                    "intervals": {"tau": interval(drawn)},
                }
            )
        return found

    def per_class(self) -> dict[str, Figures]:
        ordered = sorted(self._classes.items(), key=lambda pair: -pair[1]["tokens"])
        return {name: _outcomes(counts) for name, counts in ordered}

    def rejected_tokens(self) -> list[Figures]:
        """Return every token that was ever rejected, the most rejected first."""
        rejected = Counter({token: counts["rejected"] for token, counts in self._tokens.items()})
        return [
            {"token_id": token, "text": self._texts[token], **_outcomes(self._tokens[token])}
            for token, _ in (+rejected).most_common()
        ]

    def calibration(self) -> Figures:
        bins = [
            {
                "drafts": own["drafts"],
                "probability": own["probability"] / own["drafts"],
                "accepted": own["accepted"] / own["drafts"],
            }
            for _, own in sorted(self.drafts.items())
        ]
        errors = sum(abs(own["probability"] - own["accepted"]) for own in self.drafts.values())
        total = sum(own["drafts"] for own in self.drafts.values())
        return {"calibration": bins, "calibration_error": errors / total if total else None}


def _outcomes(counts: Counter[str]) -> Figures:
    accepted, rejected = int(counts["accepted"]), int(counts["rejected"])
    rate = accepted / (accepted + rejected) if accepted + rejected else None
    return {"tokens": counts["tokens"], "accepted": accepted, "rejected": rejected, "rate": rate}
