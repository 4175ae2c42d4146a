"""A batch of draft trees."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle.core.tensors import take
from eagle.core.tree_mask import TreeMask


@dataclass(frozen=True)
class Candidates:
    """Every child that a policy considered for a tree, whether or not it kept the child."""

    tokens: Tensor  # [rows, candidates]
    parents: Tensor  # [rows, candidates] A node of the tree, or -1 if the parent was dropped too.


@dataclass(frozen=True)
class Tree:
    """One tree for each row, padded to the same number of nodes.

    Node 0 is the root: the last token emitted, which the target has not run yet. The root is its
    own parent. Every other parent comes before its children, and a valid node has a valid parent.
    """

    tokens: Tensor  # [rows, nodes]
    parents: Tensor  # [rows, nodes]
    valid: Tensor  # [rows, nodes] It is false for padding, which is never accepted.
    depths: Tensor  # [rows, nodes] The root's depth is 0.
    ancestors: Tensor  # [rows, node, other] Whether `other` is on the path from the root to `node`.
    levels: int  # No node is deeper than this.
    scores: Tensor | None = None  # [rows, nodes] The drafter's log-probability of each path.
    candidates: Candidates | None = None  # It is None if the policy prunes nothing.
    # [rows, nodes, vocab] The drafter's distribution after each node, or zeros where it was not
    # asked. It is there if the children were sampled from it, or if the rule sets `reads_q`.
    q: Tensor | None = None
    is_sampled: bool = False
    is_static: bool = False  # It came from a CUDA graph, so its shape is one of a few.

    @staticmethod
    def build(
        tokens: Tensor, parents: Tensor, valid: Tensor, levels: int, scores: Tensor | None = None
    ) -> "Tree":
        mask = TreeMask.of_tree(parents, levels)
        return Tree(tokens, parents, valid, mask.depths, mask.visible, levels, scores)

    @staticmethod
    def of_roots(roots: Tensor) -> "Tree":
        """Return the trees of plain decoding, in which nothing is drafted."""
        tokens = roots[:, None]
        zeros, valid = torch.zeros_like(tokens), torch.ones_like(tokens, dtype=torch.bool)
        return Tree(tokens, zeros, valid, zeros, valid[:, None], levels=0)

    @property
    def is_plain(self) -> bool:
        """Whether nothing was drafted, not even a candidate that was then pruned."""
        return self.levels == 0 and self.candidates is None

    @property
    def sampled_from(self) -> Tensor | None:
        return self.q if self.is_sampled else None

    def mask(self) -> TreeMask:
        return TreeMask(self.depths, self.ancestors, is_causal=self.tokens.shape[1] == 1)

    def pruned_to(self, depths: Tensor) -> "Tree":
        """Turn the nodes deeper than `depths` [rows] into padding."""
        return replace(self, valid=self.valid & (self.depths <= depths[:, None]))

    def path_to(self, node: Tensor) -> Tensor:
        """Return the nodes from the root to `node` [rows]: [rows, levels + 1], padded with 0."""
        on_path = take(self.ancestors, node[:, None])[:, 0]
        numbers = torch.arange(self.tokens.shape[1], device=node.device)
        path = node.new_zeros(len(node), self.levels + 1)
        return path.scatter_add_(1, self.depths, numbers * on_path)

    def drafted(self, among: Tensor | bool = True) -> Tensor:
        """Mark the nodes of `among` [rows, nodes] that are neither padding nor the root."""
        return self.valid & (self.depths > 0) & among

    def reached(self, passes: Tensor) -> Tensor:
        """Mark the root, and each node whose whole path `passes` [rows, nodes]."""
        return ~(self.ancestors & ~passes[:, None])[:, :, 1:].any(2)

    def children_of(self, node: Tensor) -> Tensor:
        return self.drafted(self.parents == node[:, None])

    def of_parents(self, values: Tensor) -> Tensor:
        """From `values` [rows, nodes], return the value of each node's parent."""
        return take(values, self.parents)

    def of_tokens(self, values: Tensor) -> Tensor:
        """From `values` [rows, nodes, vocab], return what each node's parent gives its token."""
        return take(values.flatten(1), self.parents * values.shape[2] + self.tokens)

    def own_scores(self) -> Tensor:
        """Return each node's log-probability given its parent: [rows, nodes]."""
        assert self.scores is not None
        return self.scores - self.of_parents(self.scores)

    def considered(self, node: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        """Say whether `node` [rows] had candidate children, and whether `token` was pruned."""
        children = self.children_of(node)
        if self.candidates is None:
            return children.any(1), torch.zeros_like(node, dtype=torch.bool)
        below = self.candidates.parents == node[:, None]
        kept = (children & (self.tokens == token[:, None])).any(1)
        return below.any(1), (below & (self.candidates.tokens == token[:, None])).any(1) & ~kept
