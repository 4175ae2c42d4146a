"""A tree policy's view of the drafters: the deepest nodes of a growing tree, and their children."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps

TokenPath = tuple[int, ...]  # The tokens from below the root down to a node.
Proposals = dict[int, dict[str, float]]  # For each child of one node, each drafter's probability.


class Frontier(ABC):
    """At the start of a round, the frontier holds only the root."""

    roots: Tensor  # [rows] Each row's last token.
    abstains: bool = False  # Its drafters often have no guess.
    ops: TreeOps = PLAIN_TREE_OPS

    @abstractmethod
    def children(self, count: int) -> tuple[Tensor, Tensor]:
        """Return each node's best next tokens and their log-probabilities: [rows, nodes, count].

        A log-probability of -inf marks padding.
        """

    @abstractmethod
    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Move down to the nodes `tokens` [rows, nodes]. `parents` index the current frontier."""

    def by_drafter(self) -> "MergedFrontier":
        """Return a view of this frontier in which each drafter can be asked separately."""
        return MergedFrontier({"drafter": self}, self.roots)


def merged_probability(by_drafter: Mapping[str, float]) -> float:
    """Return the probability that at least one of a token's drafters is right."""
    return 1 - math.prod(1 - probability for probability in by_drafter.values())


class MergedFrontier(Frontier):
    """Several drafters grow one tree, and each continues from the tokens that the others drafted.

    The proposals are kept on the host. A drafter moves down a level only when it is next asked,
    so it cannot be asked again in a round after it has missed a level.
    """

    def __init__(self, drafters: Mapping[str, Frontier], roots: Tensor) -> None:
        self.drafters, self.roots = drafters, roots
        self.abstains = all(each.abstains for each in drafters.values())
        self.paths: list[list[TokenPath]] = [[()] for _ in range(len(roots))]
        self.proposals: list[dict[TokenPath, Proposals]] = [{} for _ in range(len(roots))]
        self._descent: tuple[Tensor, Tensor] | None = None

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        for drafter in self.drafters:
            self.ask(drafter, count)
        best = [
            [*_ranked(proposals[path]), *[(0.0, 0)] * count][:count]
            for proposals, paths in zip(self.proposals, self.paths, strict=True)
            for path in paths
        ]
        table = self.roots.new_tensor(best, dtype=torch.float64).view(len(self.roots), -1, count, 2)
        return table[..., 1].long(), table[..., 0].log().float()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.move(parents.tolist(), tokens.tolist())

    def by_drafter(self) -> "MergedFrontier":
        return self

    def ask(self, drafter: str, count: int) -> None:
        """Collect one drafter's `count` best children for each node of the frontier."""
        if self._descent:
            self.drafters[drafter].descend(*self._descent)
        tokens, scores = (each.tolist() for each in self.drafters[drafter].children(count))
        for proposals, *row in zip(self.proposals, self.paths, tokens, scores, strict=True):
            for path, children, log_probabilities in zip(*row, strict=True):
                at_node = proposals.setdefault(path, {})
                for token, score in zip(children, log_probabilities, strict=True):
                    if score > -math.inf:
                        at_node.setdefault(token, {})[drafter] = math.exp(score)

    def move(self, parents: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> None:
        """Do what `descend` does, with Python lists."""
        self.paths = [
            [(*paths[parent], token) for parent, token in zip(*row, strict=True)]
            for paths, *row in zip(self.paths, parents, tokens, strict=True)
        ]
        self._descent = self.roots.new_tensor(parents), self.roots.new_tensor(tokens)

    def sources(self, row: int, accepted: Sequence[int]) -> tuple[str, ...]:
        """Name, for each accepted token, the drafter that gave it the highest probability.

        The name is empty for a token that a tree policy drafted by itself.
        """
        found = (
            self.proposals[row].get(tuple(accepted[:depth]), {}).get(token, {"": 1.0})
            for depth, token in enumerate(accepted)
        )
        return tuple(max(each, key=each.__getitem__) for each in found)


def _ranked(proposals: Proposals) -> list[tuple[float, int]]:
    pairs = ((merged_probability(each), token) for token, each in proposals.items())
    return sorted(pairs, reverse=True)
