"""Wrap the Triton kernels that grow a draft tree as `TreeOps`. This module imports Triton.

`eagle.core.tree_ops` has each operation in plain torch. It is used for the cases that a kernel does
not cover.
"""

from torch import Tensor

from eagle.backends.cuda.kernels import trees
from eagle.core import tree_ops
from eagle.core.tree import Candidates, Tree
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import Expanded, TreeOps

# For more children than this, torch picks them. The kernel narrows the scores down in several
# passes, which is fast only if each pass keeps few of them.
_MAX_CHILDREN = 64


def _best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return the tokens and the scores [rows, nodes, count] of each node's `count` best children.

    `scores` is [rows, nodes, choices], and `ids` gives the token of each choice. `ids` is [choices]
    if all nodes choose among the same tokens, and otherwise broadcasts to the shape of `scores`. If
    `ids` is None, a choice's index is its token.
    """
    # A block head, which drafts all levels in one pass, gives every node of a level the same
    # scores. It passes them as one row that is expanded with a stride of 0.
    nodes_share_scores = scores.stride(1) == 0
    if count > _MAX_CHILDREN or nodes_share_scores:
        return tree_ops.best_children(scores, ids, count)
    if ids is not None and ids.dim() != 1:
        ids = ids.expand_as(scores)
    return trees.best_children(scores, ids, count)


def _expand(
    above: Expanded,
    children: Tensor,
    log_probabilities: Tensor,
    first: int,
    floor: float | None = None,
    may_grow: Tensor | None = None,
) -> tuple[Tensor, Tensor, Expanded]:
    """Score the `children` of the nodes `above`, and pick the best of them to expand next.

    The children are numbered from `first` on. Return each child's parent, each child's path score,
    and the picked children, as `tree_ops.expand` does.
    """
    # The kernel supports neither a minimum score (`floor`) nor a mask of the children that may be
    # picked (`may_grow`). It also ranks at most `MOST_CHOICES` children in a row.
    is_restricted = floor is not None or may_grow is not None
    children_per_row = children[0].numel()
    if is_restricted or children_per_row > trees.MOST_CHOICES:
        return tree_ops.expand(above, children, log_probabilities, first, floor, may_grow)

    parents, scores, best_candidates, best_scores, best_parents, best_tokens = trees.expand(
        above.candidates, above.scores, children, log_probabilities, first
    )
    return parents, scores, Expanded(best_candidates, best_scores, best_parents, best_tokens)


def _subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> Tree:
    node_tokens, node_parents, valid, depths, ancestors, node_scores, candidate_parents = (
        trees.subtree(tokens, parents, scores, kept, levels, floor)
    )
    candidates = Candidates(tokens[:, 1:], candidate_parents[:, 1:])  # These leave out the root.
    return Tree(
        node_tokens, node_parents, valid, depths, ancestors, levels, node_scores, candidates
    )


def _below(mask: TreeMask, parents: Tensor, depth: int) -> TreeMask:
    depths, visible = trees.below(mask.depths, mask.visible, parents, depth)
    return TreeMask(depths, visible)


TRITON_TREE_OPS = TreeOps(_best_children, _expand, _subtree, _below)
