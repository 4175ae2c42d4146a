"""Stop drafting after a token of low probability, as transformers and OpenVINO GenAI do.

A draft x gets children only if q(x) >= threshold, where q is the drafter's distribution. A token
that the drafter doubts is likely to be rejected, and then everything below it is wasted.
"""

from eagle.tree.schedules.base import Outcome, Schedule


class ThresholdSchedule(Schedule):
    """A schedule with a constant confidence threshold."""

    def __init__(self, max_levels: int, confidence_threshold: float) -> None:
        self.levels = max_levels
        self.threshold = confidence_threshold

    def observe(self, outcome: Outcome) -> None:
        """Do nothing, because the threshold never changes."""
