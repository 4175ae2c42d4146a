"""A batch of draft trees, stored as flat tensors.

Each row's nodes are numbered so that a parent comes before its children. Node 0 is the root, which
is the last token that was emitted. The target has not run the root yet, so one forward pass scores
the root and all the drafts together.

    root -+- a --- c        tokens   [root, a, b, c]
          +- b              parents  [0,    0, 0, 1]
                            depths   [0,    1, 1, 2]
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle.core.tensors import take
from eagle.core.tree_mask import TreeMask


@dataclass(frozen=True)
class Candidates:
    """Every child that a policy considered for a tree, whether or not it kept the child."""

    tokens: Tensor
    """`[rows, candidates]` Each candidate's token."""
    parents: Tensor
    """`[rows, candidates]` Each candidate's parent in the tree, or -1 if the parent was dropped."""


@dataclass(frozen=True)
class Tree:
    """One draft tree for each row, padded to the same number of nodes.

    Node 0 is the root, and is its own parent. Every other parent comes before its children, and a
    valid node has a valid parent.
    """

    tokens: Tensor
    """`[rows, nodes]` Each node's token."""
    parents: Tensor
    """`[rows, nodes]` The number of each node's parent."""
    valid: Tensor
    """`[rows, nodes]` False for a node that is padding. Such a node is never accepted."""
    depths: Tensor
    """`[rows, nodes]` Each node's distance from the root."""
    ancestors: Tensor
    """`[rows, nodes, nodes]` Entry `[r, i, j]` says whether `j` is on the path down to `i`."""
    levels: int
    """An upper bound on `depths`."""
    scores: Tensor | None = None
    """`[rows, nodes]` The drafter's log-probability of the whole path down to each node."""
    candidates: Candidates | None = None
    """The children that the policy considered. This is None if the policy prunes nothing."""
    q: Tensor | None = None
    """`[rows, nodes, vocab]` The drafter's distribution after each node.

    It is present if the children were sampled from it, or if the acceptance rule sets `reads_q`. A
    node for which the drafter was never asked has zeros.
    """
    is_sampled: bool = False
    """Whether each node's children were sampled from `q`."""
    is_static: bool = False
    """Whether a CUDA graph grew this tree. Such trees come in only a few sizes."""

    @staticmethod
    def build(
        tokens: Tensor, parents: Tensor, valid: Tensor, levels: int, scores: Tensor | None = None
    ) -> "Tree":
        """Make a tree from its nodes' parents, and derive the depths and the ancestors."""
        mask = TreeMask.of_tree(parents, levels)
        return Tree(tokens, parents, valid, mask.depths, mask.visible, levels, scores)

    @staticmethod
    def of_roots(roots: Tensor) -> "Tree":
        """Return trees without drafts, as in plain decoding. `roots` `[rows]` has their tokens."""
        tokens = roots[:, None]
        zeros = torch.zeros_like(tokens)
        valid = torch.ones_like(tokens, dtype=torch.bool)
        return Tree(
            tokens, parents=zeros, valid=valid, depths=zeros, ancestors=valid[:, None], levels=0
        )

    @property
    def is_plain(self) -> bool:
        """Whether this is a plain decoding step, with no drafts and no pruned candidates."""
        return self.levels == 0 and self.candidates is None

    @property
    def sampled_from(self) -> Tensor | None:
        """`q` if the children were sampled from it, and otherwise None."""
        return self.q if self.is_sampled else None

    def mask(self) -> TreeMask:
        """Return the attention mask under which the target verifies these trees."""
        return TreeMask(self.depths, self.ancestors, is_causal=self.tokens.shape[1] == 1)

    def pruned_to(self, depths: Tensor) -> "Tree":
        """Return a copy in which the nodes that are deeper than `depths` `[rows]` are padding."""
        return replace(self, valid=self.valid & (self.depths <= depths[:, None]))

    def path_to(self, node: Tensor) -> Tensor:
        """Return the path to each row's `node`, padded with 0: `[rows, levels + 1]`."""
        is_on_path = take(self.ancestors, node[:, None])[:, 0]
        node_numbers = torch.arange(self.tokens.shape[1], device=node.device)
        path = node.new_zeros(len(node), self.levels + 1)
        # Each node on the path adds its own number to `path[depth]`. All other nodes add 0.
        return path.scatter_add_(1, self.depths, node_numbers * is_on_path)

    def drafted(self, among: Tensor | bool = True) -> Tensor:
        """Return a mask `[rows, nodes]` of the real drafts: all nodes but the root and the padding.

        If a mask `among` `[rows, nodes]` is given, the result is true only where `among` is too.
        """
        return self.valid & (self.depths > 0) & among

    def reached(self, passes: Tensor) -> Tensor:
        """Return a mask `[rows, nodes]` of the nodes whose whole path is true in `passes`.

        The root is always true in the result, whatever `passes` holds for it.
        """
        is_failed_ancestor = self.ancestors & ~passes[:, None]
        return ~is_failed_ancestor[:, :, 1:].any(2)

    def children_of(self, node: Tensor) -> Tensor:
        """Return a mask `[rows, nodes]` of the children of each row's `node` `[rows]`."""
        # `drafted` leaves out the padding, and the root, which is its own parent.
        return self.drafted(among=self.parents == node[:, None])

    def of_parents(self, values: Tensor) -> Tensor:
        """Given a value for each node, `[rows, nodes]`, return the value of each node's parent."""
        return take(values, self.parents)

    def of_tokens(self, values: Tensor) -> Tensor:
        """Return `values[row, parent, token]` for each node's parent and token: `[rows, nodes]`.

        For example, if `values` `[rows, nodes, vocab]` holds the target's distribution after each
        node, the result is the target's probability of each draft.
        """
        vocab_size = values.shape[2]
        return take(values.flatten(1), self.parents * vocab_size + self.tokens)

    def own_scores(self) -> Tensor:
        """Return the drafter's log-probability of each node given its parent: `[rows, nodes]`."""
        assert self.scores is not None
        return self.scores - self.of_parents(self.scores)

    def considered(self, node: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        """Report what the drafter proposed after `node`, where the target chose `token`.

        Both arguments are `[rows]`, and so are the two masks that are returned. The first says
        whether the drafter proposed any child for the node. The second says whether it proposed
        `token`, and the policy then left that out.
        """
        children = self.children_of(node)
        if self.candidates is None:
            return children.any(1), torch.zeros_like(node, dtype=torch.bool)
        is_below_node = self.candidates.parents == node[:, None]
        was_proposed = (is_below_node & (self.candidates.tokens == token[:, None])).any(1)
        was_kept = (children & (self.tokens == token[:, None])).any(1)
        return is_below_node.any(1), was_proposed & ~was_kept
