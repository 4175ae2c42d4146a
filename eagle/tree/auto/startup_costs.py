"""Decide whether it is worth starting a drafter on a request that has inputs besides its prompt.

A drafter may have to process those inputs, such as a recording, before its first guess. That can
take as long as a short answer does. So the time of each such first guess is recorded as the
drafter's *startup cost*, and the drafter is started on a new answer only if

    startup cost <= 35% * expected tokens left in the answer * time of a plain step

A drafter that was refused at first may be started later. Once an answer is longer than all the
recent ones, it is expected to go on for as long again.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from weakref import WeakSet

from eagle.core.records import Generation

_EXPECTED_SAVING = 0.35  # A drafter is expected to save this share of an answer's remaining time.

# The estimates rest on this many recent samples.
_MAX_TIMINGS = 5
_MAX_LENGTHS = 32


class StartupCosts:
    """The record of what each drafter's start costs, and of the answers that it has started on."""

    def __init__(self) -> None:
        # For each drafter's name: its recent startup times per answer, and the answers on which it
        # has already started.
        self._startup_seconds: dict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_MAX_TIMINGS)
        )
        self._started: dict[str, WeakSet[Generation]] = defaultdict(WeakSet)

        self._answers: list[Generation] = []  # These are the round's answers that have inputs.
        self._finished_lengths: deque[int] = deque(maxlen=_MAX_LENGTHS)

    def start_round(self, answers: Sequence[Generation]) -> None:
        """Record the lengths of the answers that have just ended, and remember the running ones."""
        for answer in self._answers:
            if answer.stop_reason:
                self._finished_lengths.append(len(answer.tokens))
        self._answers = [answer for answer in answers if answer.request.inputs]

    def allow(self, drafter: str, step_seconds: float) -> bool:
        """Return whether starting `drafter` on the answers that are new to it is worth the time."""
        unstarted = self._unstarted_answers(drafter)
        timings = self._startup_seconds[drafter]
        # There is nothing to start, or the cost of a start is not known yet.
        if not unstarted or not timings:
            return True

        # Warming up or a stall can only make a start look slower, so the shortest timing is used.
        seconds_per_answer = min(timings)
        # Each row adds its own startup time, but the rows decode together. So the startup times are
        # summed, whereas the remaining steps are averaged.
        startup_seconds = seconds_per_answer * len(unstarted)
        steps_left = statistics.fmean(self._expected_tokens_left(answer) for answer in unstarted)
        return startup_seconds <= _EXPECTED_SAVING * steps_left * step_seconds

    def record(self, drafter: str, seconds: float) -> bool:
        """Note that `drafter` took `seconds` for a level. Return whether that included a start."""
        unstarted = self._unstarted_answers(drafter)
        if not unstarted:
            return False
        self._started[drafter].update(unstarted)
        self._startup_seconds[drafter].append(seconds / len(unstarted))
        return True

    def _unstarted_answers(self, drafter: str) -> list[Generation]:
        return [answer for answer in self._answers if answer not in self._started[drafter]]

    def _expected_tokens_left(self, answer: Generation) -> float:
        """Estimate the tokens that `answer` has left, from the recent answers that were longer.

        An answer that is already longer than all of those is expected to double.
        """
        length = len(answer.tokens)
        remainders = [final - length for final in self._finished_lengths if final > length]
        expected = statistics.fmean(remainders) if remainders else length
        return min(expected, answer.request.sampling.max_new_tokens - length)
