"""The drafting side of a round: a drafter, the tree that it fills, and how far each row goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core._drafter import Drafter
from eagle.core._noise import Noise
from eagle.core._protocols import Limits, Schedule, TreePolicy
from eagle.core._sampling import Picking, Sampler
from eagle.core._tree import Tree
from eagle.engine._picking import Picker
from eagle.engine._walks import Walk, read_outcomes


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    policy: TreePolicy
    picking: Picking = "likeliest"
    schedule: Callable[[], Schedule] | None = None  # None always drafts the whole tree


class Proposer:
    """A `Speculation` at work on one batch. Nothing carries over from one batch to the next."""

    def __init__(self, speculation: Speculation, rows: int, longest: int) -> None:
        self._speculation = speculation
        policy, schedule = speculation.policy, speculation.schedule
        # Advancing is padded to the longest accepted path; growing needs a slot per expansion.
        scratch = max(policy.nodes + 1, policy.expansions)
        self.drafting = speculation.drafter.start(rows, longest + scratch)
        self.schedules = [schedule() for _ in range(rows)] if schedule else []

    def propose(self, roots: Tensor, sampler: Sampler, noise: Noise) -> Tree:
        picker = Picker(self.drafting, self._speculation.picking, sampler, noise)
        return picker.completed(self._speculation.policy.grow(roots, picker, self._limits(roots)))

    def learn(self, tree: Tree, path: Tensor, last: Tensor, walks: Sequence[Walk]) -> None:
        if self.schedules and tree.levels:
            outcomes = read_outcomes(tree, path, last, walks)
            for schedule, outcome in zip(self.schedules, outcomes, strict=True):
                schedule.learn(outcome)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.drafting.keep_rows(rows)
        self.schedules = [self.schedules[row] for row in rows] if self.schedules else []

    def _limits(self, roots: Tensor) -> Limits | None:
        if self.schedules:
            levels = [each.levels for each in self.schedules]
            floors = [_floor(each.threshold) for each in self.schedules]
        elif self._speculation.drafter.abstains:
            levels, floors = [self._speculation.policy.levels], [-math.inf]
        else:
            return None
        return Limits(roots.new_tensor(levels), roots.new_tensor(floors, dtype=torch.float32))


def _floor(threshold: float | None) -> float:
    return math.log(threshold) if threshold else -math.inf
