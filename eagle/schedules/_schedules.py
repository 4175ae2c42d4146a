"""The schedules by name."""

from collections.abc import Callable

from eagle.core._protocols import Schedule
from eagle.schedules._adaptive import AdaptiveSchedule
from eagle.schedules._heuristic import HeuristicSchedule
from eagle.schedules._threshold import ThresholdSchedule

# Each is made from the cap on levels and --confidence-threshold. A fixed tree needs none.
SCHEDULES: dict[str, Callable[[int, float], Schedule] | None] = {
    "fixed": None,
    "heuristic": lambda cap, _: HeuristicSchedule(cap),
    "threshold": ThresholdSchedule,
    "adaptive": AdaptiveSchedule,
}
