"""`--tree auto`, the default tree policy. Its choices affect the speed, but never the output."""

from collections.abc import Mapping

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, RoundResult, TreePolicy, TreeShape, Workload
from eagle.core.tree import Tree
from eagle.options import PAPER_CHAIN_LEVELS
from eagle.tree.auto.by_bucket import BucketedTree
from eagle.tree.auto.by_cost import CostSizedTree
from eagle.tree.auto.costs import Costs

_MAX_LEVELS = 12
_MAX_NODES = 63
_MAX_WIDTH = 10


class AutoTree(TreePolicy):
    """A policy that sizes each round's tree by measured costs.

    A CUDA graph can replay only a fixed shape, so a round that uses graphs picks among a few fixed
    sizes. Any other round sizes its tree node by node.
    """

    pauses_drafters = True
    follows_timings = True

    def __init__(self, costs: Costs, max_levels: int = _MAX_LEVELS) -> None:
        self.levels = max_levels
        self.nodes = _MAX_NODES
        self._costs = costs
        self._by_cost = CostSizedTree(max_levels, _MAX_NODES, _MAX_WIDTH, costs)
        self._by_bucket = BucketedTree(max_levels)
        self._current: TreePolicy = self._by_cost

    def plan(self, workload: Workload) -> TreePolicy:
        self._current = self._by_bucket if workload.replayed else self._by_cost
        return self._current.plan(workload)

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        return self._current.grow(frontier, limits)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        self._current.observe(result, seconds)

    @property
    def runs_ahead(self) -> bool:
        """Whether a GPU may draft a round before the last one has been observed.

        The answer is always yes. Only rounds that use CUDA graphs run ahead. Their tree size is
        chosen from averages over many rounds, so it does not matter that the latest round is
        missing.
        """
        return True

    @property
    def expansions(self) -> int:
        return max(self._by_cost.expansions, self._by_bucket.expansions)

    @property
    def shape(self) -> TreeShape:
        return TreeShape("auto", self.levels, self.nodes, _MAX_WIDTH)

    @property
    def chain_levels(self) -> int:
        return min(self.levels, PAPER_CHAIN_LEVELS)

    def limited_to(self, levels: int) -> TreePolicy:
        if self.levels <= levels:
            return self
        return AutoTree(self._costs, levels)

    def __str__(self) -> str:
        return "tree sized by its cost"
