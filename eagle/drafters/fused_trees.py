"""Grow trees with the GPU's fused kernels, if they grow the same tree as the definitions do."""

from functools import cache

import torch
from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.step_downs import StepDowns
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps
from eagle.errors import first_line
from eagle.tree.dynamic import DynamicTree

_ROWS, _TOKENS = 2, 5000


class _RandomFrontier(Frontier):
    def __init__(self, ops: TreeOps, device: torch.device) -> None:
        self.ops, self.roots = ops, torch.arange(_ROWS, device=device)
        self.mask, self._depth = TreeMask.empty(_ROWS, device), 0
        self._random = torch.Generator("cpu").manual_seed(0)

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        size = _ROWS, self.mask.visible.shape[1], _TOKENS
        scores = (4 * torch.randn(size, generator=self._random, device="cpu")).log_softmax(2)
        ids = 2 * torch.arange(_TOKENS, device=self.roots.device)
        return self.ops.best_children(scores.to(ids.device), ids, count)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.mask, self._depth = self.ops.below(self.mask, parents, self._depth), self._depth + 1


@cache
def checked_tree_ops(device: torch.device) -> tuple[TreeOps, StepDowns]:
    """Return the operations to use, and the step down that was needed, if any."""
    step_downs = StepDowns("the drafter")

    def grown(ops: TreeOps) -> list[Tensor]:
        tree = DynamicTree(3, 9, 3).grow(frontier := _RandomFrontier(ops, device))
        parts = (vars(each).values() for each in (tree, tree.candidates, frontier.mask))
        return [each for values in parts for each in values if isinstance(each, Tensor)]

    try:
        from eagle.backends.cuda.triton_trees import TRITON_TREE_OPS

        if all(map(torch.equal, grown(TRITON_TREE_OPS), grown(PLAIN_TREE_OPS))):
            return TRITON_TREE_OPS, step_downs
        fault = "they grow another tree"
    except Exception as error:  # A compiler may raise any error.
        fault = first_line(error)
    step_downs.add("the Triton kernels of a tree", fault)
    return PLAIN_TREE_OPS, step_downs
