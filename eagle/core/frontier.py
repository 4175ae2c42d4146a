"""The frontier: how a tree policy sees the drafters.

The frontier is the deepest level of a growing tree. A policy asks the frontier for each node's best
children, and picks some of them. The picked children become the new frontier. The policy never
learns what kind of drafter made the guesses, or how many drafters there are.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from eagle.core.picking import BestTokens
from eagle.core.tensors import to_device
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps

# A node is named by the drafted tokens that lead down to it. The root's path is empty.
TokenPath = tuple[int, ...]
# The children proposed for one node: `proposals[token][drafter_name]` is a probability.
Proposals = dict[int, dict[str, float]]


class Frontier(ABC):
    """The deepest nodes of each row's tree. At the start of a round, that is the root alone."""

    roots: Tensor
    """`[rows]` Each row's last token."""
    abstains: bool = False
    """Whether every drafter behind this frontier often has no guess."""
    ops: TreeOps = PLAIN_TREE_OPS
    """The functions that rank the children and assemble them into a tree."""

    @abstractmethod
    def children(self, count: int) -> tuple[Tensor, Tensor]:
        """Return each node's `count` best next tokens, and their log-probabilities.

        Both tensors are `[rows, nodes, count]`. A log-probability of `-inf` marks padding.
        """

    def listed_children(self, count: int) -> BestTokens:
        """Return what `children` does, but as lists and without the padding."""
        return as_lists(*self.children(count))

    @abstractmethod
    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the frontier with the nodes `tokens` `[rows, nodes]`.

        `parents` gives each new node's parent, as an index into the current frontier.
        """

    def by_drafter(self) -> "MergedFrontier":
        """Return a view of this frontier in which each drafter can be asked separately.

        This default is for a frontier with a single drafter, which it names "drafter". A frontier
        with several drafters overrides it.
        """
        return MergedFrontier({"drafter": self}, self.roots)


def as_lists(tokens: Tensor, log_probabilities: Tensor) -> BestTokens:
    """Turn the result of `Frontier.children` into lists, and leave out the padding."""
    listed = []
    for row_tokens, row_scores in zip(tokens.tolist(), log_probabilities.tolist(), strict=True):
        row = []
        for node_tokens, node_scores in zip(row_tokens, row_scores, strict=True):
            pairs = zip(node_tokens, node_scores, strict=True)
            row.append([(token, score) for token, score in pairs if score > -math.inf])
        listed.append(row)
    return listed


def merged_probability(by_drafter: Mapping[str, float]) -> float:
    """Combine the probabilities that several drafters give one token: 1 - (1 - p1)(1 - p2)..."""
    return 1 - math.prod(1 - probability for probability in by_drafter.values())


class MergedFrontier(Frontier):
    """A frontier that lets several drafters grow one tree. Each may extend the others' drafts.

    The proposals are kept in Python dictionaries. To save work, a drafter moves down only when it
    is asked for children, and then by just one level. So a drafter that has skipped a level cannot
    catch up, and must not be asked again in that round.
    """

    def __init__(self, drafters: Mapping[str, Frontier], roots: Tensor) -> None:
        self.drafters = drafters
        self.roots = roots
        self.abstains = all(drafter.abstains for drafter in drafters.values())
        # `paths[row]` lists the nodes of the frontier. `proposals[row][path]` holds the children
        # that were proposed for the node at `path`. That node may be in the frontier or above it.
        self.paths: list[list[TokenPath]] = [[()] for _ in range(len(roots))]
        self.proposals: list[dict[TokenPath, Proposals]] = [{} for _ in range(len(roots))]
        self._last_descent: tuple[Tensor, Tensor] | None = None

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        for drafter in self.drafters:
            self.ask(drafter, count)

        ranked = []
        for row_proposals, row_paths in zip(self.proposals, self.paths, strict=True):
            ranked.append([_best_proposals(row_proposals[path], count) for path in row_paths])

        table = self.roots.new_tensor(ranked, dtype=torch.float64)
        probabilities = table[..., 0]
        tokens = table[..., 1]
        return tokens.long(), probabilities.log().float()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.move(parents.tolist(), tokens.tolist())

    def by_drafter(self) -> "MergedFrontier":
        return self

    def ask(self, drafter: str, count: int) -> None:
        """Add one drafter's `count` best children of each frontier node to `proposals`.

        `descend` only records its move, and a drafter makes that move here, when it is asked. So
        ask a drafter once at each level, and do not ask it again in a round in which it has skipped
        a level.
        """
        frontier = self.drafters[drafter]
        if self._last_descent:
            frontier.descend(*self._last_descent)
        children = frontier.listed_children(count)

        for row, paths in enumerate(self.paths):
            for path, node_children in zip(paths, children[row], strict=True):
                proposals = self.proposals[row].setdefault(path, {})
                for token, log_probability in node_children:
                    proposals.setdefault(token, {})[drafter] = math.exp(log_probability)

    def move(self, parents: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> None:
        """Do the same as `descend`, but take lists in place of tensors."""
        new_paths = []
        for paths, row_parents, row_tokens in zip(self.paths, parents, tokens, strict=True):
            children = zip(row_parents, row_tokens, strict=True)
            new_paths.append([(*paths[parent], token) for parent, token in children])
        self.paths = new_paths
        device = self.roots.device
        self._last_descent = (to_device(parents, device), to_device(tokens, device))

    def sources(self, row: int, accepted: Sequence[int]) -> tuple[str, ...]:
        """Name, for each accepted token, the drafter that gave it the highest probability.

        The name is "" if no drafter proposed the token, because the tree policy added it.
        """
        names = []
        for depth, token in enumerate(accepted):
            parent_path = tuple(accepted[:depth])
            by_drafter = self.proposals[row].get(parent_path, {}).get(token, {})
            names.append(max(by_drafter, key=by_drafter.__getitem__, default=""))
        return tuple(names)


def _best_proposals(proposals: Proposals, count: int) -> list[tuple[float, int]]:
    """Return the `count` best (probability, token) pairs, best first, padded with (0.0, 0)."""
    pairs = [(merged_probability(by_drafter), token) for token, by_drafter in proposals.items()]
    best = sorted(pairs, reverse=True)[:count]
    return best + [(0.0, 0)] * (count - len(best))
