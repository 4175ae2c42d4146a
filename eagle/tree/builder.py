"""Grow a tree level by level, so that a new policy only has to choose which children to keep."""

from dataclasses import replace

import torch
from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits
from eagle.core.tensors import take
from eagle.core.tree import Candidates, Tree


class TreeBuilder:
    """A helper for `TreePolicy.grow` that numbers the nodes, scores them and moves the frontier.

    Call `children` and then `add_level` for each level, and `tree` at the end:

    ```python
    def grow(self, frontier, limits=None):
        builder = TreeBuilder(frontier, limits)
        for _ in range(self.levels):
            log_probabilities = builder.children(4)
            if not builder.add_level(log_probabilities.exp() > 0.1, most=4):
                break
        return builder.tree()
    ```

    Pass on the `limits` that `grow` was given, so that drafting stops where a schedule says.
    """

    path_scores: Tensor
    """The log-probability of the path to each node of the frontier: [rows, nodes].

    The score is -inf for a node that can have no children, because it is padding or because a
    schedule has ended its path.
    """

    def __init__(self, frontier: Frontier, limits: Limits | None = None) -> None:
        self._frontier = frontier
        self._limits = limits
        roots = frontier.roots[:, None]
        self.path_scores = torch.zeros_like(roots, dtype=torch.float32)

        # These lists hold the tree so far, with one tensor [rows, nodes] for each level.
        self._tokens = [roots]
        self._parents = [torch.zeros_like(roots)]
        self._scores = [self.path_scores]

        # These lists hold every child that the drafter proposed, whether or not it was kept.
        self._candidate_tokens: list[Tensor] = []
        self._candidate_parents: list[Tensor] = []

        # `Frontier.descend` runs the drafter, which is wasted work after the last level. So its
        # arguments wait here until the next call of `children`.
        self._pending_descent: tuple[Tensor, Tensor] | None = None

    def children(self, count: int) -> Tensor:
        """Ask the drafter for the `count` best children of each node of the newest level.

        Return each child's log-probability given its parent: [rows, nodes, count]. The value is
        -inf where the drafter has no more guesses.
        """
        if self._pending_descent is not None:
            parents, tokens = self._pending_descent
            self._frontier.descend(parents, tokens)
        self._child_tokens, self._child_log_probs = self._frontier.children(count)
        return self._child_log_probs

    def add_level(self, wanted: Tensor, most: int) -> bool:
        """Add some of the children from the last call of `children` to the tree, as a new level.

        The mask `wanted` [rows, nodes, count] is true for the children to add. Each row adds no
        more than `most` children, and prefers those with the likeliest paths. Return whether any
        row can grow further.
        """
        _, frontier_size, count = self._child_log_probs.shape
        scores = self.path_scores[:, :, None] + self._child_log_probs
        wanted_scores = torch.where(wanted, scores, -torch.inf)

        # From here on, a row's children lie along one axis: [rows, frontier size * count].
        tokens = self._child_tokens.flatten(1)
        scores = scores.flatten(1)
        wanted_scores = wanted_scores.flatten(1)

        # The frontier's nodes are the last ones in the tree so far.
        tree_size = sum(level.shape[1] for level in self._tokens)
        first_frontier_node = tree_size - frontier_size
        child_indices = torch.arange(frontier_size * count, device=scores.device)
        parents = first_frontier_node + child_indices // count

        self._candidate_tokens.append(tokens)
        self._candidate_parents.append(torch.where(scores.isfinite(), parents, -1))

        # The row with the most wanted children sets the level's size. The other rows are padded
        # with scores of -inf.
        max_wanted = int(wanted_scores.isfinite().sum(1).max())
        level_size = min(most, max_wanted)
        if level_size == 0:
            return False

        kept = wanted_scores.argsort(dim=1, descending=True, stable=True)[:, :level_size]
        kept_tokens = take(tokens, kept)
        self.path_scores = take(wanted_scores, kept)
        self._tokens.append(kept_tokens)
        self._parents.append(parents[kept])
        self._scores.append(self.path_scores)
        self._pending_descent = (kept // count, kept_tokens)

        if self._limits is not None:
            kept_log_probs = take(self._child_log_probs.flatten(1), kept)
            may_grow = self._limits.let_grow(self._num_levels, kept_log_probs)
            self.path_scores = torch.where(may_grow, self.path_scores, -torch.inf)
        return bool(self.path_scores.isfinite().any())

    def tree(self) -> Tree:
        """Return the tree of the root and all the levels that have been added.

        The tree's `candidates` list every child that `add_level` was offered, kept or not. From
        them, the log can tell whether the target's token was proposed and then pruned.
        """
        scores = torch.cat(self._scores, 1)
        tree = Tree.build(
            tokens=torch.cat(self._tokens, 1),
            parents=torch.cat(self._parents, 1),
            valid=scores.isfinite(),
            levels=self._num_levels,
            scores=scores,
        )
        if not self._candidate_tokens:  # `add_level` was never called.
            return tree

        candidates = Candidates(
            tokens=torch.cat(self._candidate_tokens, 1),
            parents=torch.cat(self._candidate_parents, 1),
        )
        return replace(tree, candidates=candidates)

    @property
    def _num_levels(self) -> int:
        """The number of levels below the root."""
        return len(self._tokens) - 1
