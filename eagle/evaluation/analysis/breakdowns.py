"""Acceptance by context, by position, by token and by the drafter's confidence."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.analysis.tokens import judged_drafts, tokens_of, turns_with_ids
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import Turn

BREAKDOWNS = ("context", "position", "token", "confidence")
_FIRST_SPAN = {"context": 64, "position": 16}  # Each later span ends at twice its start.
_MOST_REJECTED, _CONFIDENCE_BINS = 20, 10
Figures = dict[str, Any]


def breakdowns(
    path: Path, turns: Mapping[str, Collection[int]], by: Collection[str], *, required: bool
) -> Figures:
    """`turns` holds the turns that count, by question id. Unless `required`, some may be empty."""
    counts, reader = _Counts(), AnswerReader(path)
    for answer in reader:
        if not required and answer.choices[0].per_turn is None:
            break
        key = str(answer.question_id)
        for _, number, turn in turns_with_ids(answer, path):
            if number in turns.get(key, ()):
                counts.add(key, turn, by)
    require(
        not required or "confidence" not in by or counts.drafts,
        f"{path} holds no traced drafts; run `eagle eval` again with --trace-trees, or "
        f"`eagle replay {path} --trace-trees`",
    )
    found: Figures = {f"per_{axis}": counts.per_span(axis) for axis in _FIRST_SPAN if axis in by}
    if "token" in by:
        found |= {"per_class": counts.per_class(), "most_rejected": counts.most_rejected()}
    return found | (counts.calibration() if "confidence" in by else {})


class _Counts:
    def __init__(self) -> None:
        # For each axis and span, these hold each question's rounds and tokens.
        self._spans = defaultdict[tuple[str, int], dict[str, list[int]]](dict)
        self._classes = defaultdict[str, Counter[str]](Counter)
        self._tokens = defaultdict[int, Counter[str]](Counter)
        self._texts: dict[int, str | None] = {}
        self.drafts = defaultdict[int, Counter[str]](Counter)

    def add(self, question: str, turn: Turn, by: Collection[str]) -> None:
        """A round belongs to the span of its first token."""
        starts = accumulate(turn.accept_lengths, initial=1)
        for position, length in zip(starts, turn.accept_lengths, strict=False):
            for axis, offset in (("position", 0), ("context", turn.prompt_tokens or 0)):
                span = ((position + offset) // _FIRST_SPAN[axis]).bit_length()
                own = self._spans[axis, span].setdefault(question, [0, 0])
                own[:] = own[0] + 1, own[1] + length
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

    def most_rejected(self) -> list[Figures]:
        rejected = Counter({token: counts["rejected"] for token, counts in self._tokens.items()})
        return [
            {"token_id": token, "text": self._texts[token], **_outcomes(self._tokens[token])}
            for token, _ in (+rejected).most_common(_MOST_REJECTED)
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
