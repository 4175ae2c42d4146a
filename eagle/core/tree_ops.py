"""The bookkeeping of a growing dynamic tree (EAGLE-2), as plain torch functions.

A path's score is the sum of its tokens' log-probabilities. At each level, `best_children` finds
each node's likeliest tokens, and `expand` picks the best-scoring of them to be the next frontier.
All the children remain *candidates*. At the end, `subtree` turns the best candidates into a `Tree`.

These are the reference implementations. On a GPU, a `TreeOps` replaces each of them with one fused
kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.ranking import largest
from eagle.core.tensors import take
from eagle.core.tree import Candidates, Tree
from eagle.core.tree_mask import TreeMask

LOWEST = torch.finfo(torch.float32).min


class Expanded(NamedTuple):
    """The nodes of one level that get children. Each field is [rows, nodes]."""

    candidates: Tensor
    """Each node's number among all the candidates so far. The root is candidate 0."""
    scores: Tensor
    """The log-probability of the path to each node."""
    parents: Tensor
    """The index of each node's parent in the level above."""
    tokens: Tensor


def best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` best tokens at each node and their scores, both [rows, nodes, count].

    `scores` is [rows, nodes, guesses]. `ids` gives the token of each score, and broadcasts to that
    shape. If `ids` is None, a score's index is its token.
    """
    best_scores, indices = largest(scores, count)
    tokens = indices if ids is None else ids.expand_as(scores).gather(2, indices)
    # A score that is NaN or above 0 is replaced by a valid one. The order stays as it is.
    return tokens, as_valid_log_probabilities(best_scores)


def as_valid_log_probabilities(scores: Tensor) -> Tensor:
    """Make `scores` valid log-probabilities: NaN becomes -inf, and anything above 0 becomes 0.

    A drafter that overflows may give such values. Without this repair, a child's path could score
    higher than its parent's. The tree might then keep the child and drop the parent.
    """
    return scores.nan_to_num(nan=-torch.inf, posinf=0.0, neginf=-torch.inf).clamp_(max=0)


def expand(
    above: Expanded,
    children: Tensor,
    log_probabilities: Tensor,
    first: int,
    floor: float | None = None,
    may_grow: Tensor | None = None,
) -> tuple[Tensor, Tensor, Expanded]:
    """Score the children of the nodes `above`, and pick the best `width` of them to expand next.

    `children` and their `log_probabilities` are [rows, nodes, width]. The children are numbered as
    candidates, starting at `first`. A child can be picked only if its path scores at least `floor`,
    and if it is true in the mask `may_grow` [rows, nodes * width].

    Return each child's parent and path score, both [rows, nodes * width], and the picked children.
    """
    width = children.shape[2]
    path_scores = (above.scores[:, :, None] + log_probabilities).flatten(1)
    eligible_scores = path_scores if may_grow is None else path_scores.where(may_grow, -torch.inf)

    picked = best_of(eligible_scores, width, floor)
    picked_scores = take(eligible_scores, picked)
    if floor is not None:
        # `best_of` picks the same number of children in every row. Those that score below `floor`
        # become padding.
        picked_scores = picked_scores.where(picked_scores >= floor, -torch.inf)

    below = Expanded(
        candidates=first + picked,
        scores=picked_scores,
        parents=picked // width,
        tokens=take(children.flatten(1), picked),
    )
    parents = above.candidates.repeat_interleave(width, 1)
    return parents, path_scores, below


def best_of(scores: Tensor, count: int, floor: float | None) -> Tensor:
    """Return the indices of each row's `count` best `scores` [rows, candidates], best first.

    With a `floor`, `count` is first lowered to the largest number of scores in any row that reach
    the floor. Counting them makes the host wait for the device.
    """
    if floor is not None:
        count = min(count, int((scores >= floor).sum(1).max()))
    # A child of probability 1 ties with its parent, which comes earlier in `scores`. A stable sort
    # keeps the parent first.
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> Tree:
    """Make a `Tree` from some of the candidates.

    `tokens`, `parents` and `scores` [rows, candidates] describe all the candidates, of which the
    first is the root. `kept` [rows, nodes] lists those to keep, in ascending order, and must
    include each one's parent. A kept candidate that scores below `floor` becomes padding.
    """
    node_numbers = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
    node_of_candidate = torch.full_like(tokens, -1).scatter_(1, kept, node_numbers)
    parent_nodes = take(node_of_candidate, parents)

    kept_scores = take(scores, kept)
    tree = Tree.build(
        tokens=take(tokens, kept),
        parents=take(parent_nodes, kept),
        valid=kept_scores >= floor,
        levels=levels,
        scores=kept_scores,
    )
    # The tree also lists every candidate but the root, so that the log can tell whether the
    # target's token was proposed and then pruned. A parent of -1 marks padding or a dropped parent.
    candidate_parents = parent_nodes.where(scores > -torch.inf, -1)
    return replace(tree, candidates=Candidates(tokens[:, 1:], candidate_parents[:, 1:]))


class TreeOps(NamedTuple):
    """One implementation of each step in this file, and of `TreeMask.below`."""

    best_children: Callable[[Tensor, Tensor | None, int], tuple[Tensor, Tensor]]
    expand: Callable[..., tuple[Tensor, Tensor, Expanded]]
    subtree: Callable[[Tensor, Tensor, Tensor, Tensor, int, float], Tree]
    below: Callable[[TreeMask, Tensor, int], TreeMask]


PLAIN_TREE_OPS = TreeOps(best_children, expand, subtree, TreeMask.below)
