"""`--tree best`, the tree of the n likeliest paths.

With a *block drafter*, which guesses all the levels in one pass, this is the tree of DDTree.

If the drafter's probabilities are right, the expected number of accepted drafts is the sum of the
probabilities of the tree's paths. No tree of n nodes has a larger sum than the n likeliest paths.

A dynamic tree finds exactly those paths if its width is n, because a level can hold at most n of
them. The width is capped at `MAX_WIDTH`, so a tree of more nodes than that may miss a path.
"""

from dataclasses import replace

from eagle.core.policy import TreePolicy
from eagle.options import MAX_WIDTH
from eagle.tree.dynamic import DynamicTree


class BestTree(DynamicTree):
    """A dynamic tree whose width equals its number of nodes.

    A large width is cheap for a drafter that guesses all the levels in one pass. Other drafters
    must run on every node that gets children.
    """

    def __init__(self, levels: int = 15, nodes: int = 15) -> None:
        super().__init__(levels, nodes, width=min(nodes, MAX_WIDTH))
        self._shape = replace(self._shape, kind="best")

    def limited_to(self, levels: int) -> TreePolicy:
        if self.shape.levels <= levels:
            return self
        return BestTree(levels, self.shape.nodes)
