"""EAGLE-1's static tree, which has the same shape in every round. A chain is its simplest case.

The shape says which ranks to draft, and the drafter says which tokens have those ranks. A node is
written as its rank path, so (0, 2) is the third likeliest child of the root's likeliest child:

    root ─┬─ (0) ─┬─ (0, 0)
          │       ├─ (0, 1)
          │       └─ (0, 2)
          └─ (1) ─── (1, 0)

The shape is known in advance, so all the indexing is planned once, and a round only gathers tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.policy import SAMPLED_CHILDREN_FIX, Limits, TreePolicy, TreeShape
from eagle.core.tree import Tree
from eagle.errors import UnsoundPair
from eagle.options import PAPER_CHAIN_LEVELS
from eagle.tree.rank_paths import read_rank_paths

_RankPath = tuple[int, ...]


class _LevelPlan(NamedTuple):
    """The indices that build one level of a static tree from the frontier above it."""

    parents: list[int]
    """The parent of each node of the level, as an index into the frontier."""
    ranks: list[int]
    """The rank of each node among its parent's children."""
    expanded: list[int]
    """The indices of the level's nodes that have children, and so form the next frontier."""
    expanded_parents: list[int]
    """The entries of `parents` that belong to the expanded nodes."""


class StaticTree(TreePolicy):
    """A tree with a fixed shape, which is given as a list of rank paths.

    The path `[0, 2]` is the third likeliest child of the root's likeliest child. Every path's
    parent must be listed too, as in `StaticTree([[0], [1], [0, 0]])`. `tree_choices` may also be
    any text that `--tree-choices` takes. The default is EAGLE-1's tree of 25 nodes.
    """

    width: int
    capturable = True
    varies_depth = False

    def __init__(self, tree_choices: str | Sequence[Sequence[int]] | None = None) -> None:
        self.paths = read_rank_paths(tree_choices)
        self.nodes = len(self.paths)
        self.levels = max(len(path) for path in self.paths)
        self.width = 1 + max(max(path) for path in self.paths)

        # The nodes are numbered level by level. Node 0 is the root, whose path is empty.
        node_paths = sorted([(), *self.paths], key=lambda path: (len(path), path))
        node_of_path = {path: node for node, path in enumerate(node_paths)}
        self._parents = [node_of_path[path[:-1]] for path in node_paths]

        self._level_plans = _plan_levels(self.paths)
        self._index_tensors: dict[tuple[torch.device, tuple[int, ...]], Tensor] = {}

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        roots = frontier.roots
        rows = len(roots)
        frontier_scores = roots.new_zeros(rows, 1, dtype=torch.float32)

        # These lists hold the tree so far, with one tensor [rows, nodes] for each level.
        tokens = [roots[:, None]]
        scores = [frontier_scores]

        for level, plan in enumerate(self._level_plans, start=1):
            # Pick this level's nodes from the frontier's children, by parent and rank.
            children, child_log_probs = frontier.children(max(plan.ranks) + 1)
            parents = self._index_tensor(plan.parents, roots)
            ranks = self._index_tensor(plan.ranks, roots)
            level_log_probs = child_log_probs[:, parents, ranks]
            level_scores = frontier_scores[:, parents] + level_log_probs
            if limits is not None and not level_scores.isfinite().any():
                break

            level_tokens = children[:, parents, ranks]
            tokens.append(level_tokens)
            scores.append(level_scores)
            if not plan.expanded:
                break

            # Move the frontier to the nodes that have children. If a schedule ends a path, its
            # score is set to -inf, so that all the nodes below it become padding.
            if limits is not None:
                may_grow = limits.let_grow(level, level_log_probs)
                level_scores = torch.where(may_grow, level_scores, -torch.inf)
            expanded = self._index_tensor(plan.expanded, roots)
            frontier_scores = level_scores[:, expanded]
            if limits is not None and not frontier_scores.isfinite().any():
                break

            expanded_parents = self._index_tensor(plan.expanded_parents, roots)
            frontier.descend(expanded_parents.expand(rows, -1), level_tokens[:, expanded])

        all_tokens = torch.cat(tokens, 1)
        all_scores = torch.cat(scores, 1)
        num_nodes = all_tokens.shape[1]  # A schedule may have cut off the deepest levels.
        all_parents = self._index_tensor(self._parents, roots)[:num_nodes]
        return Tree.build(
            tokens=all_tokens,
            parents=all_parents.expand(rows, -1),
            valid=all_scores.isfinite(),
            levels=len(tokens) - 1,
            scores=all_scores,
        )

    @property
    def expansions(self) -> int:
        return sum(len(plan.expanded) for plan in self._level_plans)

    @property
    def shape(self) -> TreeShape:
        kind = "chain" if self.width == 1 else "static"
        return TreeShape(kind, self.levels, self.nodes, self.width, paths=self.paths)

    def limited_to(self, levels: int) -> TreePolicy:
        if self.levels <= levels:
            return self
        return StaticTree([path for path in self.paths if len(path) <= levels])

    def check_sampled_children(self) -> None:
        """Refuse a shape that skips a rank, such as one that has the path (0, 2) but not (0, 1).

        When children are sampled, a rank is the order of drawing. Rejection sampling must try the
        children in that order, with none left out.
        """
        for path in self.paths:
            rank = path[-1]
            previous_sibling = (*path[:-1], rank - 1)
            if rank > 0 and previous_sibling not in self.paths:
                raise UnsoundPair(
                    "rejection sampling is unsound on a tree that skips a sampled sibling; add "
                    f"{list(previous_sibling)} to --tree-choices, {SAMPLED_CHILDREN_FIX}"
                )

    def __str__(self) -> str:
        if self.width == 1:
            return f"chain of {self.levels}"
        return super().__str__()

    def _index_tensor(self, indices: list[int], like: Tensor) -> Tensor:
        """Return `indices` as a tensor on the device of `like`.

        Each list is copied to the device only once, because a CUDA graph cannot copy from the host.
        """
        key = (like.device, tuple(indices))
        if key not in self._index_tensors:
            self._index_tensors[key] = like.new_tensor(indices)
        return self._index_tensors[key]


class ChainTree(StaticTree):
    """A single path of `levels` drafts, as in standard speculative decoding."""

    def __init__(self, levels: int = PAPER_CHAIN_LEVELS) -> None:
        super().__init__([[0] * depth for depth in range(1, levels + 1)])


def _plan_levels(paths: Sequence[_RankPath]) -> list[_LevelPlan]:
    """Work out the indices that build each level of the tree with these sorted rank paths."""
    paths_with_children = {path[:-1] for path in paths}
    num_levels = max(len(path) for path in paths)

    plans = []
    frontier: list[_RankPath] = [()]
    for depth in range(1, num_levels + 1):
        level = [path for path in paths if len(path) == depth]
        parents = [frontier.index(path[:-1]) for path in level]
        ranks = [path[-1] for path in level]
        expanded = [index for index, path in enumerate(level) if path in paths_with_children]
        expanded_parents = [parents[index] for index in expanded]
        plans.append(_LevelPlan(parents, ranks, expanded, expanded_parents))
        frontier = [level[index] for index in expanded]
    return plans
