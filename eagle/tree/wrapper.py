"""The base of the policies that add something to another policy, such as checks or a schedule."""

from collections.abc import Mapping
from copy import copy
from typing import Self

from eagle.core.policy import RoundResult, TreePolicy, TreeShape, Workload


class PolicyWrapper(TreePolicy):
    """A policy that passes every call on to the policy `inner`. A subclass defines `grow`."""

    inner: TreePolicy
    planned: TreePolicy
    """The policy that `inner.plan` chose for this round. `grow` should call `planned.grow`."""

    def __init__(self, inner: TreePolicy) -> None:
        self._wrap(inner)

    def plan(self, workload: Workload) -> TreePolicy:
        self.planned = self.inner.plan(workload)
        return self

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        self.inner.observe(result, seconds)

    @property
    def expansions(self) -> int:
        return self.inner.expansions

    @property
    def shape(self) -> TreeShape:
        return self.inner.shape

    def limited_to(self, levels: int) -> Self:
        limited = copy(self)
        limited._wrap(self.inner.limited_to(levels))
        return limited

    def check_sampled_children(self) -> None:
        self.inner.check_sampled_children()

    def __str__(self) -> str:
        return str(self.inner)

    def _wrap(self, inner: TreePolicy) -> None:
        """Make `inner` the wrapped policy, and take on its sizes."""
        self.inner = inner
        self.planned = inner  # Each `plan` replaces this by the policy chosen for that round.
        self.levels = inner.levels
        self.nodes = inner.nodes
        self.width = inner.width
        self.pauses_drafters = inner.pauses_drafters
