"""EAGLE-2's dynamic tree: expand the most confident paths, then rerank all the candidates."""

import math

import torch

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, TreePolicy, TreeShape
from eagle.core.tree import Tree
from eagle.core.tree_ops import LOWEST, Expanded, best_of


class DynamicTree(TreePolicy):
    """A node's score is the log-probability of its path. The defaults are upstream EAGLE's.

    At each level, the `width` best nodes get `width` children each. Of all those candidates, the
    `nodes` best are verified. Paths under `min_probability` are dropped, and paths under
    `min_to_expand` get no children. Those two save work on a CPU, but read from the device.
    """

    width: int
    varies_depth = False

    def __init__(
        self,
        levels: int = 6,
        nodes: int = 59,
        width: int = 10,
        min_probability: float = 0.0,
        min_to_expand: float = 0.0,
    ) -> None:
        self._shape = TreeShape("dynamic", levels, nodes, width, min_probability, min_to_expand)
        # A tree of n nodes cannot use more than n levels, or more than n children of a node.
        self.levels, self.width = min(levels, nodes), min(width, nodes)
        self.nodes = min(nodes, self.width + (self.levels - 1) * self.width**2)
        self._floor, self._expansion_floor = (
            math.log(least) if least else None
            for least in (min_probability, max(min_probability, min_to_expand))
        )
        self.capturable = self._expansion_floor is None

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        floor, expansion_floor = self._floor, self._expansion_floor
        if limits:  # Leave out the nodes that are padding in every row.
            floor, expansion_floor = (LOWEST if f is None else f for f in (floor, expansion_floor))

        # Expansion. These hold every candidate so far, root first, with a part for each level.
        ops, roots = frontier.ops, frontier.roots[:, None]
        tokens, parents = [roots], [torch.zeros_like(roots)]
        scores = [torch.zeros_like(roots, dtype=torch.float32)]
        expanded, first = Expanded(parents[0], scores[0], parents[0], roots), 1
        for level in range(1, self.levels + 1):
            children, log_probabilities = frontier.children(self.width)
            may_grow = limits.let_grow(level, log_probabilities.flatten(1)) if limits else None
            level_parents, level_scores, expanded = ops.expand(
                expanded, children, log_probabilities, first, expansion_floor, may_grow
            )
            tokens.append(children.flatten(1))
            parents.append(level_parents)
            scores.append(level_scores)
            first += level_scores.shape[1]
            if level == self.levels or expanded.tokens.shape[1] == 0:
                break
            frontier.descend(expanded.parents, expanded.tokens)

        # Reranking. A child never scores above its parent, so the best nodes form a tree.
        all_tokens, all_parents, all_scores = (
            torch.cat(each, 1) for each in (tokens, parents, scores)
        )
        kept = best_of(all_scores, 1 + self.nodes, floor).sort().values
        lowest = LOWEST if floor is None else floor
        return ops.subtree(all_tokens, all_parents, all_scores, kept, level, lowest)

    @property
    def expansions(self) -> int:
        return (self.levels - 1) * self.width

    @property
    def shape(self) -> TreeShape:
        return self._shape

    def limited_to(self, levels: int) -> TreePolicy:
        shape = self._shape
        if shape.levels <= levels:
            return self
        floors = shape.min_probability, shape.min_to_expand
        return DynamicTree(levels, shape.nodes, shape.width or self.width, *floors)
