"""Before each round, choose among a few fixed tree sizes, to get the most tokens per second.

The list of sizes, from plain decoding up to the largest tree, is called the *ladder*. The rate of
size k is

    rate(k) = (1 + gain(1) + ... + gain(k)) / seconds(k)

where gain(k) is how many more drafts size k accepts than size k - 1, on average. A smaller tree
consists of the best nodes of a larger tree. So a round with one size also shows roughly what every
smaller size would have accepted. The gains are therefore measured on the same text, and need no
extra rounds. A size's time can be learned only by running it, so now and then a round tries the
size above or below the best one.
"""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.records import AcceptedPath
from eagle.core.tree import Tree
from eagle.tree.auto.costs import MIN_SECONDS, CostClass, cost_class
from eagle.tree.dynamic import DynamicTree


class TreeSize(NamedTuple):
    """The settings of one dynamic tree on the ladder."""

    levels: int
    nodes: int
    width: int


SIZES = (
    TreeSize(levels=1, nodes=3, width=3),
    TreeSize(levels=2, nodes=7, width=4),
    TreeSize(levels=4, nodes=15, width=6),
    TreeSize(levels=5, nodes=31, width=8),
    TreeSize(levels=7, nodes=63, width=10),
)

_DECAY = 0.98  # A `_DecayingMean` multiplies its older samples by this at each new sample.
_MIN_TIMINGS = 2  # Every size is timed this often before any sizes are compared.
_MAX_TIMINGS = 5  # A size's time is the median of this many recent rounds.
_TRIAL_INTERVAL = 24  # Once in this many rounds, the size above or below the best one is tried.


@dataclass
class _DecayingMean:
    """A mean in which recent samples weigh more. It is 0 until it has a sample."""

    total: float = 0.0
    weight: float = 1e-9

    def add(self, sample: float) -> None:
        self.total = _DECAY * self.total + sample
        self.weight = _DECAY * self.weight + 1

    @property
    def value(self) -> float:
        return self.total / self.weight


class BucketedTree(TreePolicy):
    """A policy that hands each round to one of a few dynamic trees, or to plain decoding."""

    def __init__(self, max_levels: int) -> None:
        # The ladder, the gains and each list of timings are all indexed by size, smallest first.
        self._ladder: list[TreePolicy] = [NoDraft()]
        for size in SIZES:
            self._ladder.append(DynamicTree(min(size.levels, max_levels), size.nodes, size.width))
        self.levels = self._ladder[-1].levels
        self.nodes = self._ladder[-1].nodes

        # A round's time depends on the workload (batch size, context length and sampling), so each
        # class of workloads has its own timings. One set of gains serves them all.
        self._gains = [_DecayingMean() for _ in self._ladder]
        self._timings_by_class: dict[CostClass, list[deque[float]]] = {}
        self._num_rounds = 0

    def plan(self, workload: Workload) -> TreePolicy:
        workload_class = cost_class(workload)
        if workload_class not in self._timings_by_class:
            no_timings = [deque[float](maxlen=_MAX_TIMINGS) for _ in self._ladder]
            self._timings_by_class[workload_class] = no_timings
        self._timings = self._timings_by_class[workload_class]

        self._num_rounds += 1
        self._planned = self._ladder[self._choose_size()]
        return self._planned

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        return self._planned.grow(frontier, limits)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        # The size is read from the result, because the next round may already have been planned.
        if result.policy not in self._ladder:
            return
        size_run = self._ladder.index(result.policy)
        self._timings[size_run].append(sum(seconds.values()))

        accepted_by_smaller = 0.0
        for size in range(1, size_run + 1):
            accepted = _mean_accepted_within(self._ladder[size], result.accepted)
            self._gains[size].add(accepted - accepted_by_smaller)
            accepted_by_smaller = accepted

    @property
    def expansions(self) -> int:
        return max(tree.expansions for tree in self._ladder)

    def _choose_size(self) -> int:
        """Return the index of the size to run in this round."""
        untimed = [size for size, times in enumerate(self._timings) if len(times) < _MIN_TIMINGS]
        if untimed:
            # The largest size goes first, because its rounds also measure the smaller sizes' gains.
            return untimed[-1]

        fastest = self._fastest_size()
        num_trials, rounds_since_trial = divmod(self._num_rounds, _TRIAL_INTERVAL)
        if rounds_since_trial > 0:
            return fastest

        # This round tries a neighbour of the fastest size, alternately the larger and the smaller.
        if num_trials % 2 == 0:
            return min(fastest + 1, len(self._ladder) - 1)
        return max(fastest - 1, 0)

    def _fastest_size(self) -> int:
        """Return the index of the size that is expected to give the most tokens per second."""
        rates = []
        tokens_per_round = 1.0
        for gain, times in zip(self._gains, self._timings, strict=True):
            tokens_per_round += gain.value
            seconds_per_round = max(statistics.median_low(times), MIN_SECONDS)
            rates.append(tokens_per_round / seconds_per_round)
        return rates.index(max(rates))


def _mean_accepted_within(tree: TreePolicy, paths: Sequence[AcceptedPath]) -> float:
    """Return how many of a round's accepted drafts `tree` would also have held, per row.

    A draft counts if it is within the tree's depth, and was among the `tree.nodes` best by score.
    """
    count = 0
    for path in paths:
        count += sum(1 for rank in path.ranks[: tree.levels] if rank <= tree.nodes)
    return count / len(paths)
