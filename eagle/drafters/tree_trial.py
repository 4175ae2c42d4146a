"""The self-check that a back end's tree kernels must pass before a head may use them.

Growing a tree takes many small tensor operations (`core/tree_ops.py`), whose launches cost a GPU
more than their work does. So a back end may replace them with fused kernels. The back end grows a
small test tree with both versions. It uses its kernels only if every tensor comes out equal.
"""

import torch
from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import TreeOps
from eagle.tree.dynamic import DynamicTree

_ROWS = 2
_VOCAB_SIZE = 5000
_LOGIT_SCALE = 4  # This makes the random guesses peaked, so that the tree has several levels.


class _RandomFrontier(Frontier):
    """A frontier that makes the same random guesses each time, and calls `ops` as a head does."""

    def __init__(self, ops: TreeOps, device: torch.device) -> None:
        self.ops = ops
        self.roots = torch.arange(_ROWS, device=device)
        self.mask = TreeMask.empty(_ROWS, device)
        self._depth = 0
        self._generator = torch.Generator("cpu").manual_seed(0)

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        nodes = self.mask.visible.shape[1]
        logits = torch.randn((_ROWS, nodes, _VOCAB_SIZE), generator=self._generator, device="cpu")
        log_probabilities = (_LOGIT_SCALE * logits).log_softmax(2).to(self.roots.device)

        # The token ids differ from the logits' indices, as for a head with a draft vocabulary.
        ids = 2 * torch.arange(_VOCAB_SIZE, device=self.roots.device)
        return self.ops.best_children(log_probabilities, ids, count)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.mask = self.ops.below(self.mask, parents, self._depth)
        self._depth += 1


def grow_trial_tree(ops: TreeOps, device: torch.device) -> list[Tensor]:
    """Grow a small tree with `ops`, and return every tensor of the result, for comparison."""
    frontier = _RandomFrontier(ops, device)
    tree = DynamicTree(levels=3, nodes=9, width=3).grow(frontier)

    tensors = []
    for record in (tree, tree.candidates, frontier.mask):
        tensors += [value for value in vars(record).values() if isinstance(value, Tensor)]
    return tensors
