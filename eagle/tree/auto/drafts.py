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

    In each row of `drafts`, a parent must come before its children. The tensors are filled in
    NumPy, where setting single entries is much faster than in torch.
    """
    max_drafts = max(len(row_drafts) for row_drafts in drafts)
    if max_drafts == 0:
        return Tree.of_roots(roots)

    # Column 0 is the root, and column n is a row's nth draft. A parent of -1 marks padding, or a
    # candidate whose parent is not in the tree.
    shape = (len(drafts), 1 + max_drafts)
    tokens = np.zeros(shape, np.int64)
    parents = np.full(shape, -1, np.int64)
    scores = np.full(shape, -np.inf, np.float32)
    tokens[:, 0] = roots.tolist()
    parents[:, 0] = 0
    scores[:, 0] = 0

    levels = 0
    for row, row_drafts in enumerate(drafts):
        node_of_path: dict[TokenPath, int] = {(): 0}
        for node, draft in enumerate(row_drafts, start=1):
            tokens[row, node] = draft.path[-1]
            parents[row, node] = node_of_path.get(draft.path[:-1], -1)
            if draft.chance > 0:
                scores[row, node] = math.log(draft.chance)
            if node <= size:
                node_of_path[draft.path] = node
                levels = max(levels, len(draft.path))

    num_nodes = 1 + size
    valid = parents[:, :num_nodes] >= 0
    tree_parents = parents[:, :num_nodes].clip(min=0)  # Padding hangs below the root.
    depths, ancestors = _depths_and_ancestors(tree_parents)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(roots.device, non_blocking=True)

    return Tree(
        tokens=on_device(tokens[:, :num_nodes]),
        parents=on_device(tree_parents),
        valid=on_device(valid),
        depths=on_device(depths),
        ancestors=on_device(ancestors),
        levels=levels,
        scores=on_device(scores[:, :num_nodes]),
        candidates=Candidates(on_device(tokens[:, 1:]), on_device(parents[:, 1:])),
    )


def _depths_and_ancestors(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute `Tree.depths` and `Tree.ancestors` from each node's parent [rows, nodes]."""
    rows, num_nodes = parents.shape
    depths = np.zeros((rows, num_nodes), np.int64)
    ancestors = np.tile(np.eye(num_nodes, dtype=bool), (rows, 1, 1))

    for row, row_parents in enumerate(parents.tolist()):
        for node in range(1, num_nodes):
            parent = row_parents[node]
            depths[row, node] = depths[row, parent] + 1
            ancestors[row, node] |= ancestors[row, parent]
    return depths, ancestors
