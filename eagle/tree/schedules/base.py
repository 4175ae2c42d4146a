"""The interface of a schedule."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Outcome(NamedTuple):
    """What a schedule learns from one round of its answer."""

    levels: int
    """The number of levels that were drafted for the answer. It is 0 if nothing was drafted."""
    accepted: list[float]
    """The drafter's probability of each accepted draft, in the order of the text."""
    rejected: float | None
    """The drafter's probability of the first rejected draft.

    The value is None if no draft was rejected, because the accepted path ended at a leaf.
    """


class Schedule(ABC):
    """A rule for how deep one answer drafts in its next round. A schedule works with any tree.

    A subclass sets `levels`, and optionally `threshold`, in its constructor, and updates them in
    `observe`. Every answer gets its own deep copy of the schedule, so attributes can hold that
    answer's history. If the constructor has a parameter named `max_levels`, it receives the tree's
    number of levels. A parameter named `confidence_threshold` receives the value of
    `--confidence-threshold`.
    """

    levels: int
    """The most levels to draft in the next round, at least 1. The tree policy may draft fewer."""
    threshold: float | None = None
    """A draft whose probability is under this value is still verified, but gets no children."""

    @abstractmethod
    def observe(self, outcome: Outcome) -> None:
        """Update `levels` and `threshold` after a round."""
