"""The tree of the n likeliest paths. On a block drafter, this is DDTree's."""

from dataclasses import replace

from eagle.core.policy import TreePolicy
from eagle.options import MAX_WIDTH
from eagle.tree.dynamic import DynamicTree


class BestTree(DynamicTree):
    """A dynamic tree that is as wide as it is large misses no path, up to 64 nodes.

    A block drafter runs once whatever the width is. Other drafters run every expanded node.
    """

    def __init__(self, levels: int = 15, nodes: int = 15) -> None:
        super().__init__(levels, nodes, min(nodes, MAX_WIDTH))
        self._shape = replace(self._shape, kind="best")

    def limited_to(self, levels: int) -> TreePolicy:
        return self if self.shape.levels <= levels else BestTree(levels, self.shape.nodes)
