"""The interface of a drafter that learns from finished answers (docs/how-to/learning.md)."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from eagle.core.drafter import Drafter
from eagle.core.records import Generation


class InUse(NamedTuple):
    """The drafter that a learner currently offers to the engine."""

    drafter: Drafter | None
    """This is None until the learner has a drafter that is worth using."""
    version: int | None = None
    """This number changes whenever the drafter is replaced."""


class Learner(ABC):
    """Collects an engine's finished answers, and improves a drafter with them."""

    name: str
    """The name of the drafter that this learner supplies."""
    in_use: InUse
    """The current drafter. `learn` may replace this value from another thread."""
    reads_features = False
    """Whether `add` needs the target's hidden states, in `Generation.features`."""

    @abstractmethod
    def add(self, answer: Generation) -> None:
        """Take a finished answer. This runs between two rounds, so it must be quick."""

    @property
    def is_due(self) -> bool:
        """Whether enough answers have arrived for `learn` to have work to do."""
        return False

    def learn(self) -> None:  # noqa: B027
        """Do the slow work, such as training.

        The engine may suspend this call between any two torch operators, to answer a request.
        """
