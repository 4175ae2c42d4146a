"""Trees of a fixed shape, given as paths of child ranks (EAGLE-1). A chain is one of them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eagle.core._protocols import Frontier
from eagle.core._tree import Tree


class StaticTree:
    """The path (0, 2) is the third likeliest child of the root's likeliest child.

    Every path's parent must be listed too.
    """

    def __init__(self, paths: Sequence[Sequence[int]]) -> None:
        ordered = sorted({(), *map(tuple, paths)}, key=lambda path: (len(path), path))
        numbers = {path: number for number, path in enumerate(ordered)}
        inner = {path[:-1] for path in ordered}
        self.nodes = len(ordered) - 1
        self.expansions = len(inner) - 1
        self._parents = [numbers[path[:-1]] for path in ordered]
        # For each level: its nodes' places in the frontier above, their ranks, and which go on.
        self._levels: list[tuple[list[int], list[int], list[int]]] = []
        frontier = ordered[:1]
        for depth in range(1, len(ordered[-1]) + 1):
            level = [path for path in ordered if len(path) == depth]
            places = [frontier.index(path[:-1]) for path in level]
            continued = [number for number, path in enumerate(level) if path in inner]
            self._levels.append((places, [path[-1] for path in level], continued))
            frontier = [level[number] for number in continued]

    def grow(self, roots: Tensor, frontier: Frontier) -> Tree:
        rows = len(roots)
        levels = [roots[:, None]]
        above = roots.new_zeros(rows, 1, dtype=torch.float32)  # the frontier's scores
        scores = [above]
        for places, ranks, continued in self._levels:
            children, log_probabilities = frontier.children(max(ranks) + 1)
            levels.append(children[:, places, ranks])
            scores.append((above[:, :, None] + log_probabilities)[:, places, ranks])
            if continued:
                above = scores[-1][:, continued]
                parents = roots.new_tensor([places[number] for number in continued])
                frontier.descend(parents.expand(rows, -1), levels[-1][:, continued])
        tokens = torch.cat(levels, 1)
        parents = roots.new_tensor(self._parents).expand(rows, -1)
        valid = torch.ones_like(tokens, dtype=torch.bool)
        tree = Tree.build(tokens, parents, valid, len(self._levels))
        return replace(tree, scores=torch.cat(scores, 1))
