"""The interface of a drafter that learns from finished answers (docs/how-to/learning.md)."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from eagle.core.drafter import Drafter
from eagle.core.records import Generation


class InUse(NamedTuple):
    drafter: Drafter | None  # It is None while nothing has been learnt that pays.
    version: int | None = None  # It changes whenever the drafter is replaced.


class Learner(ABC):
    name: str  # Its drafter's name.
    in_use: InUse  # `learn` may replace this from another thread.
    reads_features = False  # It needs `Generation.features`.

    @abstractmethod
    def add(self, answer: Generation) -> None:
        """Take a finished answer. This must be quick."""

    @property
    def is_due(self) -> bool:
        return False

    def learn(self) -> None:  # noqa: B027
        """Do the slow work that is due. It may be paused before any of torch's operators."""
