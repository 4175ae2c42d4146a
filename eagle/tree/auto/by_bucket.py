"""Before each round, pick the one of a few fixed tree sizes that gives the most tokens per second.

A round with one size also shows what every smaller size would have accepted. So each size's gain
over the next smaller one is measured on the same text, and only the sizes' times need trials.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from itertools import accumulate

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.tree import Tree
from eagle.tree.auto.costs import cost_class
from eagle.tree.dynamic import DynamicTree

SIZES = ((1, 3, 3), (2, 7, 4), (4, 15, 6), (5, 31, 8), (7, 63, 10))  # Levels, nodes and width.
_DECAY = 0.98  # Earlier gains are multiplied by this whenever a new one is measured.
_TRUSTED_TIMINGS = 2
_TRIAL_EVERY = 24  # Every 24th round tries the next larger or the next smaller size, in turn.


class BucketedTree(TreePolicy):
    def __init__(self, max_levels: int) -> None:
        trees = [DynamicTree(min(levels, max_levels), *rest) for levels, *rest in SIZES]
        self._trees: list[TreePolicy] = [NoDraft(), *trees]
        self.levels, self.nodes = trees[-1].levels, trees[-1].nodes
        # Each drafting size has a sum of its extra tokens, and a count of the rounds in that sum.
        self._gains = [[0.0, 1e-9] for _ in trees]
        self._timings: dict[Hashable, list[deque[float]]] = defaultdict(
            lambda: [deque(maxlen=5) for _ in self._trees]
        )
        self._rounds = 0

    def plan(self, workload: Workload) -> TreePolicy:
        self._times = self._timings[cost_class(workload)]
        self._rounds += 1
        untimed = [n for n, times in enumerate(self._times) if len(times) < _TRUSTED_TIMINGS]
        wanted = untimed[-1] if untimed else self._fastest() + self._trial()
        self._picked = min(max(wanted, 0), len(self._trees) - 1)
        return self._trees[self._picked]

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        return self._trees[self._picked].grow(frontier, limits)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        if result.policy not in self._trees:
            return
        picked, smaller = self._trees.index(result.policy), 0.0  # A later round may be planned.
        self._times[picked].append(sum(seconds.values()))
        for tree, gain in zip(self._trees[1 : picked + 1], self._gains, strict=False):
            ranks = (rank for path in result.accepted for rank in path.ranks[: tree.levels])
            accepted = sum(rank <= tree.nodes for rank in ranks) / len(result.accepted)
            gain[:] = _DECAY * gain[0] + accepted - smaller, _DECAY * gain[1] + 1
            smaller = accepted

    @property
    def expansions(self) -> int:
        return max(tree.expansions for tree in self._trees)

    def _fastest(self) -> int:
        tokens = accumulate((gain / rounds for gain, rounds in self._gains), initial=1.0)
        seconds = (max(statistics.median_low(times), 1e-9) for times in self._times)
        rates = [each / time for each, time in zip(tokens, seconds, strict=True)]
        return rates.index(max(rates))

    def _trial(self) -> int:
        trials, since = divmod(self._rounds, _TRIAL_EVERY)
        return 0 if since else (1, -1)[trials % 2]
