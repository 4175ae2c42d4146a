"""Estimate what one more level from a drafter would cost, and how many tokens it would add."""

import statistics
from collections import deque
from collections.abc import Sequence

from eagle.tree.auto.calibration import Calibration

# A drafter that does not pay is paused. It is tried again after a number of rounds that doubles.
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 128
_READING_SHARE = (
    0.02  # A trial waits until reading the missed tokens takes this share of the pause.
)
_TRUSTED_TIMINGS = 3  # The first timing may include a compilation.
_KEPT_AFTER_A_PAUSE = 3


class DrafterEstimates:
    def __init__(self, drafter: str, calibration: Calibration) -> None:
        self._drafter, self._calibration = drafter, calibration
        self._timings = {first: deque[float](maxlen=9) for first in (True, False)}
        self._confidences = deque[float](maxlen=32)  # Its highest probability at recent nodes.
        self._chances: list[float] = []  # Those confidences, calibrated at the start of the round.
        self._readings = deque[float](maxlen=3)  # The seconds for each token that it had missed.
        self._missed = 0
        self._idle, self._pause, self._resuming = 0, _FIRST_PAUSE, False

    def start_round(self, context: int, step_seconds: float) -> bool:
        """Return whether the drafter must be tried, because it is new or its pause is over."""
        self._missed = min(self._idle, context)
        reading = min(self._readings, default=0.0) * self._missed
        is_due = self._idle >= self._pause and reading <= _READING_SHARE * self._idle * step_seconds
        # A trial lasts two rounds, because the first one mostly reads the missed tokens.
        second_round, self._resuming = self._resuming, is_due
        if self._resuming:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._calibration.forget(self._drafter)
            while len(self._confidences) > _KEPT_AFTER_A_PAUSE:
                self._confidences.popleft()
        self._idle += 1
        self._chances = [self._calibration.alone(self._drafter, p) for p in self._confidences]
        return self._resuming or second_round or len(self._timings[True]) < _TRUSTED_TIMINGS

    def rested(self) -> None:
        """Count a round in which nothing was drafted."""
        self._idle += 1

    def seconds(self, *, first: bool) -> float:
        """Return a level's time. A round's `first` level also reads the last round's tokens."""
        timings = self._timings[first]
        return statistics.median_low(timings) if len(timings) >= _TRUSTED_TIMINGS else 0.0

    def net_gain(self, open_chances: Sequence[float], node_cost: float) -> float:
        """Return the tokens that its children would add, less the cost of verifying them.

        Each open chance is that of reaching a node where no other drafter's child is right.
        """
        if not self._chances:
            return sum(open_chances)
        gains = (max(0.0, a * b - node_cost) for a in open_chances for b in self._chances)
        return sum(gains) / len(self._chances)

    def record(self, confidence: float, seconds: float | None, *, first: bool) -> None:
        if seconds is not None and (not first or self._idle <= 1):
            self._timings[first].append(seconds)
        elif seconds is not None and self._missed >= _FIRST_PAUSE:
            self._readings.append((seconds - self.seconds(first=True)) / self._missed)
        self._confidences.append(confidence)
        self._idle = 0

    def reward(self) -> None:
        """Shorten the drafter's next pause, because one of its tokens was accepted."""
        self._pause = max(_FIRST_PAUSE, self._pause - 4)
