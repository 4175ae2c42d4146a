"""Apply a schedule to any tree policy.

Before a round, each row's schedule says how deep that row may draft, and the policy gets those
numbers as `Limits`. After the round, each schedule is told how its row's drafts fared.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral, Real
from weakref import WeakKeyDictionary

import torch

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, RoundResult, TreePolicy, Workload
from eagle.core.records import Generation
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree
from eagle.errors import require
from eagle.tree.schedules.base import Outcome, Schedule
from eagle.tree.wrapper import PolicyWrapper

# A schedule may take its threshold from a draft's probability, which can round to just above 1.
_MAX_THRESHOLD = 1.001


class ScheduledTree(PolicyWrapper):
    """A policy whose trees are limited by a schedule. Each answer gets a copy of the schedule."""

    def __init__(self, inner: TreePolicy, schedule: Schedule) -> None:
        super().__init__(inner)
        _check_schedule(schedule)
        self._initial_schedule = schedule
        self._schedule_by_answer: WeakKeyDictionary[Generation, Schedule] = WeakKeyDictionary()
        self._row_schedules: list[Schedule] = []  # The schedule of each row in the current round.

    def plan(self, workload: Workload) -> TreePolicy:
        for answer in workload.answers:
            if answer not in self._schedule_by_answer:
                self._schedule_by_answer[answer] = deepcopy(self._initial_schedule)
        self._row_schedules = [self._schedule_by_answer[answer] for answer in workload.answers]

        # Limits change a tree's shape from round to round, so no CUDA graph can replay the tree.
        return super().plan(workload._replace(replayed=False))

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        max_levels = [schedule.levels for schedule in self._row_schedules]
        log_thresholds = [_log_threshold(schedule) for schedule in self._row_schedules]
        device = frontier.roots.device
        row_limits = Limits(
            levels=to_device(max_levels, device),
            floors=to_device(log_thresholds, device, torch.float32),
        )
        # `self.planned` is the policy that the wrapped policy's `plan` returned for this round.
        return self.planned.grow(frontier, row_limits)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        super().observe(result, seconds)
        if result.tree.levels == 0:
            return
        for schedule, outcome in zip(self._row_schedules, _outcomes(result), strict=True):
            schedule.observe(outcome)
            _check_schedule(schedule)

    def threshold(self, answer: Generation) -> float | None:
        return self._schedule_by_answer[answer].threshold


def _log_threshold(schedule: Schedule) -> float:
    """Return the logarithm of the schedule's threshold, or -inf if it has none."""
    if not schedule.threshold:
        return -math.inf
    return math.log(schedule.threshold)


def _outcomes(result: RoundResult) -> list[Outcome]:
    """Return what each row's schedule learns from a round.

    An `Outcome` reports only one rejected draft. If the last accepted node had several children,
    the first of them is reported.
    """
    accepted_counts = [path.accepted for path in result.accepted]
    last_depths = to_device(accepted_counts, result.path.device)
    last_nodes = take(result.path, last_depths[:, None])[:, 0]
    is_child = result.tree.children_of(last_nodes)  # [rows, nodes]
    first_rejected = is_child.max(1, keepdim=True).indices  # This finds each row's first True.

    # One copy to the host fetches all the probabilities. Column 0 is the rejected draft's, and the
    # other columns follow the accepted path.
    nodes = torch.cat([first_rejected, result.path[:, 1:]], 1)
    probabilities = take(result.tree.own_scores().exp(), nodes).tolist()

    outcomes = []
    for path, row_probabilities in zip(result.accepted, probabilities, strict=True):
        accepted = row_probabilities[1 : 1 + path.accepted]
        rejected = row_probabilities[0] if path.rejected else None
        outcomes.append(Outcome(levels=path.levels, accepted=accepted, rejected=rejected))
    return outcomes


def _check_schedule(schedule: Schedule) -> None:
    """Raise `EagleError` unless the schedule's `levels` and `threshold` are usable."""
    name = type(schedule).__name__

    levels = getattr(schedule, "levels", None)
    require(
        isinstance(levels, Integral) and int(levels) >= 1,
        f"{name}.levels must be an integer of at least 1, not {levels!r}",
    )

    threshold = schedule.threshold
    require(
        threshold is None or (isinstance(threshold, Real) and 0 <= threshold <= _MAX_THRESHOLD),
        f"{name}.threshold must be None or a probability, not {threshold!r}",
    )
