"""The drafts of an automatic tree, which are kept in Python lists until the tree is complete.

Each draft has a *chance*: the estimated probability that the round accepts it. A draft is accepted
only if its parent is, so

    chance(child) = chance(parent) * P(the target picks the child's token)

`Calibration` estimates the last factor from the probability that the drafters gave the token. The
expected number of accepted drafts in a tree is the sum of its drafts' chances.
"""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.frontier import Proposals, TokenPath
from eagle.core.tree import Candidates, Tree
from eagle.tree.auto.calibration import Calibration


class Draft(NamedTuple):
    """A node of one row's growing tree."""

    chance: float
    path: TokenPath  # The path holds the tokens from below the root down to this node.
    parent: int  # The parent is given by its index in the frontier of the level above.


ROOT = Draft(chance=1.0, path=(), parent=0)


def children_of(
    parents: Sequence[Draft], proposals: dict[TokenPath, Proposals], calibration: Calibration
) -> list[Draft]:
    """Return all the children that were proposed for one row's frontier, likeliest first."""
    children = []
    for index, parent in enumerate(parents):
        for token, chance in calibration.chances(proposals[parent.path]).items():
            children.append(Draft(parent.chance * chance, (*parent.path, token), index))
    return likeliest_first(children)


def likeliest_first(drafts: Iterable[Draft]) -> list[Draft]:
    """Sort drafts by their chance. Drafts of equal chance keep their order."""
    return sorted(drafts, key=attrgetter("chance"), reverse=True)


def as_tree(roots: Tensor, drafts: Sequence[Sequence[Draft]], size: int) -> Tree:
    """Pack each row's first `size` drafts into a `Tree`, and list all drafts in its `candidates`.

    In each row of `drafts`, a parent must come before its children.
    """
    max_drafts = max(len(row_drafts) for row_drafts in drafts)
    if max_drafts == 0:
        return Tree.of_roots(roots)

    rows = [
        _tree_row(root, row_drafts, size, max_drafts)
        for root, row_drafts in zip(roots.tolist(), drafts, strict=True)
    ]

    def on_device(field: str, dtype: type) -> Tensor:
        # NumPy reads nested lists several times faster than torch does.
        array: np.ndarray = np.array([getattr(row, field) for row in rows], dtype)
        return torch.from_numpy(array).to(roots.device, non_blocking=True)

    return Tree(
        tokens=on_device("tokens", np.int64),
        parents=on_device("parents", np.int64),
        valid=on_device("valid", bool),
        depths=on_device("depths", np.int64),
        ancestors=on_device("ancestors", bool),
        levels=max(len(draft.path) for row in drafts for draft in (ROOT, *row[:size])),
        scores=on_device("scores", np.float32),
        candidates=Candidates(
            tokens=on_device("candidate_tokens", np.int64),
            parents=on_device("candidate_parents", np.int64),
        ),
    )


class _TreeRow(NamedTuple):
    """One row of each of a `Tree`'s tensors, as lists."""

    tokens: list[int]
    parents: list[int]
    valid: list[bool]
    depths: list[int]
    ancestors: list[list[bool]]
    scores: list[float]
    candidate_tokens: list[int]
    candidate_parents: list[int]


def _tree_row(root: int, drafts: Sequence[Draft], size: int, max_drafts: int) -> _TreeRow:
    """Lay out one row's first `size` drafts as nodes, and all its drafts as candidates."""
    node_of_path: dict[TokenPath, int] = {(): 0}
    for node, draft in enumerate(drafts[:size], start=1):
        node_of_path[draft.path] = node

    # A parent of -1 marks padding, or a candidate whose parent is not in the tree.
    missing = max_drafts - len(drafts)
    tokens = [draft.path[-1] for draft in drafts] + [0] * missing
    parents = [node_of_path.get(draft.path[:-1], -1) for draft in drafts] + [-1] * missing
    chances = [draft.chance for draft in drafts[:size]] + [0.0] * missing

    tree_parents = [0] + [max(parent, 0) for parent in parents[:size]]  # Padding is below the root.
    depths = [0]
    ancestors = [[True] + [False] * size]
    for node, parent in enumerate(tree_parents[1:], start=1):
        depths.append(depths[parent] + 1)
        ancestors.append(ancestors[parent].copy())
        ancestors[node][node] = True

    return _TreeRow(
        tokens=[root, *tokens[:size]],
        parents=tree_parents,
        valid=[True] + [parent >= 0 for parent in parents[:size]],
        depths=depths,
        ancestors=ancestors,
        scores=[0.0] + [math.log(chance) if chance else -math.inf for chance in chances[:size]],
        candidate_tokens=tokens,
        candidate_parents=parents,
    )
