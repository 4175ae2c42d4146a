"""Decide when a drafter with an encoder of its own is worth starting on an answer.

Its first guess for an answer runs that encoder, which can take as long as a short answer does.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from weakref import WeakSet

from eagle.core.records import Generation

_SAVING = 0.35  # A drafter is expected to save this share of the steps that are left.


class Openings:
    def __init__(self) -> None:
        self._seconds = defaultdict[str, deque[float]](lambda: deque(maxlen=5))
        self._opened = defaultdict[str, WeakSet[Generation]](WeakSet)
        self._lengths = deque[int](maxlen=32)  # Those of the answers that ended last.
        self._answers: list[Generation] = []

    def start_round(self, answers: Sequence[Generation]) -> None:
        self._lengths.extend(len(each.tokens) for each in self._answers if each.stop_reason)
        self._answers = [each for each in answers if each.request.inputs]

    def allow(self, drafter: str, step_seconds: float) -> bool:
        if not (waiting := self._waiting(drafter)) or not self._seconds[drafter]:
            return True
        left = statistics.fmean(map(self._expected_tokens, waiting))
        return min(self._seconds[drafter]) * len(waiting) <= _SAVING * left * step_seconds

    def record(self, drafter: str, seconds: float) -> bool:
        """Note that the drafter was asked. Return whether that opened some answer."""
        if waiting := self._waiting(drafter):
            self._opened[drafter].update(waiting)
            self._seconds[drafter].append(seconds / len(waiting))
        return bool(waiting)

    def _waiting(self, drafter: str) -> list[Generation]:
        return [each for each in self._answers if each not in self._opened[drafter]]

    def _expected_tokens(self, answer: Generation) -> float:
        """An answer that is longer than all the recent ones is expected to double."""
        done = len(answer.tokens)
        left = statistics.fmean([n - done for n in self._lengths if n > done] or [done])
        return min(left, answer.request.sampling.max_new_tokens - done)
