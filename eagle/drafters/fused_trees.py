"""Check the GPU's fused kernels for growing a tree, before a head is allowed to use them.

Growing a tree takes many small tensor operations (`core/tree_ops.py`), whose launches cost a GPU
more than their work does. The fused kernels replace them. Both versions grow one tree from the same
random guesses, and the fused kernels are used only if every tensor comes out equal.
"""

from functools import cache

import torch
from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.step_downs import StepDowns
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps
from eagle.errors import first_line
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

        # The ids differ from the columns' numbers, as they do for a head with a smaller vocabulary.
        ids = 2 * torch.arange(_VOCAB_SIZE, device=self.roots.device)
        return self.ops.best_children(log_probabilities, ids, count)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.mask = self.ops.below(self.mask, parents, self._depth)
        self._depth += 1


@cache
def checked_tree_ops(device: torch.device) -> tuple[TreeOps, StepDowns]:
    """Return the fused operations if they work on `device`, and otherwise the plain ones.

    In the second case, the returned `StepDowns` says why the fused ones were given up.
    """
    step_downs = StepDowns("the drafter")
    try:
        from eagle.backends.cuda.triton_trees import TRITON_TREE_OPS

        fused_tensors = _grow_test_tree(TRITON_TREE_OPS, device)
        plain_tensors = _grow_test_tree(PLAIN_TREE_OPS, device)
        if all(map(torch.equal, fused_tensors, plain_tensors)):
            return TRITON_TREE_OPS, step_downs
        cause = "they grow another tree"
    except Exception as error:  # A compiler may raise any error.
        cause = first_line(error)

    step_downs.add("the Triton kernels of a tree", cause)
    return PLAIN_TREE_OPS, step_downs


def _grow_test_tree(ops: TreeOps, device: torch.device) -> list[Tensor]:
    """Grow a small tree with `ops`, and return the tensors of the tree, its candidates and mask."""
    frontier = _RandomFrontier(ops, device)
    tree = DynamicTree(levels=3, nodes=9, width=3).grow(frontier)

    tensors = []
    for record in (tree, tree.candidates, frontier.mask):
        tensors += [value for value in vars(record).values() if isinstance(value, Tensor)]
    return tensors
