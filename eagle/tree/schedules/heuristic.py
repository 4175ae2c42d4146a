"""The heuristic schedule of transformers, which probes for the depth that the text allows.

levels <- levels + 2    if every level of the last round was accepted
levels <- levels - 1    otherwise
"""

from eagle.tree.schedules.base import Outcome, Schedule

_INITIAL_LEVELS = 5


class HeuristicSchedule(Schedule):
    """A schedule that drafts two more levels after a full acceptance, and otherwise one fewer."""

    def __init__(self, max_levels: int) -> None:
        self.max_levels = max_levels
        self.levels = min(_INITIAL_LEVELS, max_levels)

    def observe(self, outcome: Outcome) -> None:
        if outcome.levels == 0:  # A round without a draft gives no information.
            return
        if len(outcome.accepted) == outcome.levels:
            self.levels = min(self.levels + 2, self.max_levels)
        else:
            self.levels = max(self.levels - 1, 1)
