"""The Triton kernels of a growing tree, behind `TreeOps`. Importing this imports Triton."""

from typing import Any

from torch import Tensor

from eagle.backends.cuda.kernels import trees
from eagle.core import tree_ops
from eagle.core.tree import Candidates, Tree
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import Expanded, TreeOps

_MOST_CHILDREN = 64  # A pass over the scores must leave far fewer of them.


def _best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    if count > _MOST_CHILDREN or scores.stride(1) == 0:  # The nodes of a block share one guess.
        return tree_ops.best_children(scores, ids, count)
    return trees.best_children(
        scores, ids if ids is None or ids.dim() == 1 else ids.expand_as(scores), count
    )


def _expand(
    above: Expanded, children: Tensor, log_probabilities: Tensor, first: int, *limits: Any
) -> tuple[Tensor, Tensor, Expanded]:
    if any(each is not None for each in limits) or children[0].numel() > trees.MOST_CHOICES:
        return tree_ops.expand(above, children, log_probabilities, first, *limits)
    parents, scores, *best = trees.expand(*above[:2], children, log_probabilities, first)
    return parents, scores, Expanded(*best)


def _subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> Tree:
    own_tokens, own_parents, valid, depths, ancestors, own_scores, linked = trees.subtree(
        tokens, parents, scores, kept, levels, floor
    )
    candidates = Candidates(tokens[:, 1:], linked[:, 1:])
    return Tree(own_tokens, own_parents, valid, depths, ancestors, levels, own_scores, candidates)


def _below(mask: TreeMask, parents: Tensor, depth: int) -> TreeMask:
    return TreeMask(*trees.below(mask.depths, mask.visible, parents, depth))


TRITON_TREE_OPS = TreeOps(_best_children, _expand, _subtree, _below)
