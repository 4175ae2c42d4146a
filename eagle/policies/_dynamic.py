"""Trees shaped by the draft's confidence (EAGLE-2): expand the best paths, then rerank."""

import math

import torch
from torch import Tensor

from eagle.core._block import take
from eagle.core._protocols import Frontier
from eagle.core._tree import Tree


class DynamicTree:
    """A node's score is the log-probability of its path.

    At each level the `width` best nodes get `width` children each; of all those, the `nodes` best
    are kept. With `min_probability`, unlikely paths are neither expanded nor verified: that saves
    a CPU real work, at the price of reading scores back from the device.
    """

    def __init__(self, levels: int, nodes: int, width: int, min_probability: float = 0.0) -> None:
        # A tree of n nodes has no use for a deeper level or a lower rank than n.
        self._levels, self._width = min(levels, nodes), min(width, nodes)
        self.nodes = min(nodes, self._width + (self._levels - 1) * self._width**2)
        self.expansions = (self._levels - 1) * self._width
        self._floor = math.log(min_probability) if min_probability else None

    def grow(self, roots: Tensor, frontier: Frontier) -> Tree:
        # Every candidate so far, root first, [rows, candidates]; `expanded` indexes them.
        tokens = roots[:, None]
        parents = expanded = torch.zeros_like(tokens)
        scores = torch.zeros_like(tokens, dtype=torch.float32)
        for level in range(1, self._levels + 1):
            children, log_probabilities = frontier.children(self._width)
            level_scores = (take(scores, expanded)[:, :, None] + log_probabilities).flatten(1)
            first = tokens.shape[1]
            tokens = torch.cat([tokens, children.flatten(1)], 1)
            parents = torch.cat([parents, expanded.repeat_interleave(self._width, 1)], 1)
            scores = torch.cat([scores, level_scores], 1)
            best = self._best(level_scores, self._width)
            if level == self._levels or best.shape[1] == 0:
                break
            expanded = first + best
            frontier.descend(best // self._width, take(tokens, expanded))

        kept = self._best(scores, 1 + self.nodes).sort().values
        valid = torch.ones_like(kept, dtype=torch.bool)
        if self._floor is not None:
            valid = take(scores, kept) >= self._floor
        renumbered = torch.searchsorted(kept, take(parents, kept))
        return Tree.build(take(tokens, kept), renumbered, valid, level)

    def _best(self, scores: Tensor, count: int) -> Tensor:
        if self._floor is not None:
            count = min(count, int((scores >= self._floor).sum(1).max()))
        # Stable, so that a certain child, which ties with its parent, never comes before it.
        return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
