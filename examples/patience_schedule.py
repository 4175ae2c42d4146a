"""A schedule that drafts deeper after a full acceptance, and shallower only after repeated misses.

    levels <- levels + 1    after a round in which no draft was rejected
    levels <- levels - 1    after `patience` rounds in a row in which one was

Try it from this folder:

    eagle generate "Why is the sea salty?" \\
        --schedule 'patience_schedule:PatienceSchedule(patience=3)'
"""

from eagle.tree import Outcome, Schedule


class PatienceSchedule(Schedule):
    """The depth of one answer's trees. Every answer gets its own copy of this object."""

    # A parameter that is named `max_levels` is given the depth of the tree in use.
    def __init__(self, max_levels: int = 20, patience: int = 2) -> None:
        self.max_levels = max_levels
        self.patience = patience
        self.levels = min(2, max_levels)  # The engine reads `levels` before each round.
        self.misses = 0

    def observe(self, outcome: Outcome) -> None:
        if outcome.levels == 0:  # A round without a draft gives no information.
            return

        if outcome.rejected is None:
            self.levels = min(self.levels + 1, self.max_levels)
            self.misses = 0
            return

        self.misses += 1
        if self.misses == self.patience:
            self.levels = max(self.levels - 1, 1)
            self.misses = 0
