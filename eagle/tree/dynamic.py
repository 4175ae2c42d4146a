"""EAGLE-2's dynamic tree, whose shape follows the drafter's confidence.

A draft is accepted only if its whole path is, and the drafter's probability q is a good estimate of
a token's chance of acceptance. So each node is scored by its path x_1 ... x_d:

    score = log q(x_1) + log q(x_2 | x_1) + ... + log q(x_d | x_1 ... x_d-1)

The tree is made in two phases.

1. **Expansion.** At each level, the `width` best nodes get `width` children each. All of those
   children become candidates.
2. **Reranking.** The `nodes` best candidates of all levels are kept. A child never scores above its
   parent, so they form a connected tree.
"""

import math

import torch

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, TreePolicy, TreeShape
from eagle.core.tree import Tree
from eagle.core.tree_ops import LOWEST, Expanded, best_of


class DynamicTree(TreePolicy):
    """EAGLE-2's tree, which expands the likeliest paths and verifies the best of all it has seen.

    - `levels` is the depth of the tree.
    - `nodes` is the number of drafts that the target verifies, not counting the root.
    - `width` is both the number of nodes that are expanded at each level, and the number of
      children that each of them gets.
    - `min_probability` drops every path that is less likely than this.
    - `min_to_expand` gives no children to a path that is less likely than this.

    The defaults are upstream EAGLE's. `min_probability` and `min_to_expand` save work on a CPU.
    They make the tree's size depend on the drafter's probabilities, so a CUDA graph cannot replay a
    tree that uses them.
    """

    width: int
    varies_depth = False  # An answer file does not log the depth of each round's tree.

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
        self.levels = min(levels, nodes)
        self.width = min(width, nodes)
        num_candidates = self.width + (self.levels - 1) * self.width**2
        self.nodes = min(nodes, num_candidates)

        # A path below the first minimum is dropped. A path below the second gets no children.
        self._min_score = _log_or_none(min_probability)
        self._min_score_to_expand = _log_or_none(max(min_probability, min_to_expand))
        # With a minimum, the tree's size varies. A CUDA graph can capture only a fixed size.
        self.capturable = self._min_score_to_expand is None

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        min_score = self._min_score
        min_score_to_expand = self._min_score_to_expand
        if limits is not None:
            # `limits` may end a path, whose score is then -inf. A finite minimum, however low,
            # drops the nodes that are -inf in every row, so they are not expanded or verified.
            if min_score is None:
                min_score = LOWEST
            if min_score_to_expand is None:
                min_score_to_expand = LOWEST

        # These lists hold every candidate so far, with one tensor for each level.
        roots = frontier.roots[:, None]
        zeros = torch.zeros_like(roots)
        root_scores = torch.zeros_like(roots, dtype=torch.float32)
        tokens = [roots]
        parents = [zeros]
        scores = [root_scores]
        num_candidates = 1

        # Expansion: give children to the best nodes of each level, starting with the root.
        # `Expanded.candidates` holds each node's index among all the candidates, and the root's is
        # 0.
        expanded = Expanded(candidates=zeros, scores=root_scores, parents=zeros, tokens=roots)
        for level in range(1, self.levels + 1):
            children, log_probs = frontier.children(self.width)
            may_grow = None if limits is None else limits.let_grow(level, log_probs.flatten(1))
            level_parents, level_scores, expanded = frontier.ops.expand(
                expanded, children, log_probs, num_candidates, min_score_to_expand, may_grow
            )
            tokens.append(children.flatten(1))
            parents.append(level_parents)
            scores.append(level_scores)
            num_candidates += level_scores.shape[1]

            has_nodes_to_expand = expanded.tokens.shape[1] > 0
            if level == self.levels or not has_nodes_to_expand:
                break
            frontier.descend(expanded.parents, expanded.tokens)

        # Reranking: keep the root and the best drafts. Sorting them by index puts every parent
        # before its children.
        all_tokens = torch.cat(tokens, 1)
        all_parents = torch.cat(parents, 1)
        all_scores = torch.cat(scores, 1)
        kept = best_of(all_scores, 1 + self.nodes, min_score).sort().values
        min_valid_score = LOWEST if min_score is None else min_score
        num_levels = len(tokens) - 1  # The first entry of `tokens` is the root.
        return frontier.ops.subtree(
            all_tokens, all_parents, all_scores, kept, num_levels, min_valid_score
        )

    @property
    def expansions(self) -> int:
        return (self.levels - 1) * self.width

    @property
    def shape(self) -> TreeShape:
        return self._shape

    def limited_to(self, levels: int) -> TreePolicy:
        if self._shape.levels <= levels:
            return self
        assert self._shape.width is not None
        return DynamicTree(
            levels=levels,
            nodes=self._shape.nodes,
            width=self._shape.width,
            min_probability=self._shape.min_probability,
            min_to_expand=self._shape.min_to_expand,
        )


def _log_or_none(min_probability: float) -> float | None:
    """Convert a minimum probability into a minimum score. A minimum of 0 becomes None: no limit."""
    if min_probability == 0:
        return None
    return math.log(min_probability)
