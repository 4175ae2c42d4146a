"""The bookkeeping of a growing tree. These are the definitions, and a GPU fuses each of them."""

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
    """The nodes that get children. Each field is [rows, nodes]."""

    candidates: Tensor  # Their numbers among all the candidates, of which the root is 0.
    scores: Tensor  # The log-probabilities of their paths.
    parents: Tensor  # Their parents' places in the frontier above.
    tokens: Tensor


def best_children(scores: Tensor, ids: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return the tokens and the scores [rows, nodes, count] of the best of a `Guess`."""
    best, places = largest(scores, count)
    return places if ids is None else ids.expand_as(scores).gather(2, places), in_order(best)


def in_order(scores: Tensor) -> Tensor:
    """An overflow in a drafter may cost acceptance, but it must not break the tree's order."""
    return scores.nan_to_num(-torch.inf, 0.0, -torch.inf).clamp_(max=0)


def expand(
    above: Expanded,
    children: Tensor,  # [rows, nodes, width]
    log_probabilities: Tensor,
    first: int,  # The number of the first of these children among all the candidates.
    floor: float | None = None,  # A path under this is not expanded. That needs a read.
    may_grow: Tensor | None = None,  # [rows, nodes x width]
) -> tuple[Tensor, Tensor, Expanded]:
    """Return the children's parents and path scores [rows, nodes x width], and the best `width`."""
    width = children.shape[2]
    scores = (above.scores[:, :, None] + log_probabilities).flatten(1)
    ranking = scores if may_grow is None else scores.where(may_grow, -torch.inf)
    best = best_of(ranking, width, floor)
    kept = take(ranking, best)
    if floor is not None:  # Another row may be the only one that needs a node.
        kept = kept.where(kept >= floor, -torch.inf)
    below = Expanded(first + best, kept, best // width, take(children.flatten(1), best))
    return above.candidates.repeat_interleave(width, 1), scores, below


def best_of(scores: Tensor, count: int, floor: float | None) -> Tensor:
    if floor is not None:
        count = min(count, int((scores >= floor).sum(1).max()))
    # A child of probability 1 ties with its parent. A stable sort keeps the parent first.
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def subtree(
    tokens: Tensor, parents: Tensor, scores: Tensor, kept: Tensor, levels: int, floor: float
) -> Tree:
    """Make a tree of the candidates `kept` [rows, nodes], which ascend and have their parents."""
    kept_scores = take(scores, kept)
    numbers = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
    parents = take(torch.full_like(tokens, -1).scatter_(1, kept, numbers), parents)
    candidates = Candidates(tokens[:, 1:], parents.where(scores > -torch.inf, -1)[:, 1:])
    tree = Tree.build(
        take(tokens, kept), take(parents, kept), kept_scores >= floor, levels, kept_scores
    )
    return replace(tree, candidates=candidates)


class TreeOps(NamedTuple):
    best_children: Callable[[Tensor, Tensor | None, int], tuple[Tensor, Tensor]]
    expand: Callable[..., tuple[Tensor, Tensor, Expanded]]
    subtree: Callable[[Tensor, Tensor, Tensor, Tensor, int, float], Tree]
    below: Callable[[TreeMask, Tensor, int], TreeMask]


PLAIN_TREE_OPS = TreeOps(best_children, expand, subtree, TreeMask.below)
