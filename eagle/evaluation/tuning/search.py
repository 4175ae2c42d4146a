"""Search for the static tree that accepts the most on recorded ranks, or that is the fastest.

A node adds to tau the share of rounds whose true path passes through it. A child is never likelier
than its parent, so the best nodes form a tree. Rounds mostly start where the drafter has just
missed, and that depends on the tree, so the search is repeated with the last tree's rounds.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice

from eagle.evaluation.tuning.ranks import AnswerRanks, RankPath

Cost = Callable[[int, int], float]  # It gives a round's plain steps from its nodes and levels.
_PASSES = 4
_OTHER_ROOTS = 0.25  # The weight of a token at which none of the last tree's rounds started.
_PRIOR = 8.0  # A node's children start from this many rounds of their level's mean rates.


def best_tree(
    answers: Sequence[AnswerRanks], nodes: int, levels: int, width: int
) -> list[RankPath]:
    def pick(chances: _Chances) -> list[RankPath]:
        return [path for path, _ in islice(chances.best_first(levels), nodes)]

    return _search(answers, width, pick, lambda nodes, levels: 1.0)


def fastest_tree(
    answers: Sequence[AnswerRanks], cost: Cost, most_nodes: int, levels: int, width: int
) -> list[RankPath]:
    def candidates(chances: _Chances) -> Iterator[tuple[float, list[RankPath]]]:
        for deepest in range(1, levels + 1):
            paths, gains = zip(*islice(chances.best_first(deepest), most_nodes), strict=True)
            sizes = zip(accumulate(gains), accumulate(map(len, paths), max), strict=True)
            for count, (gain, depth) in enumerate(sizes, 1):
                yield (1 + gain) / cost(count, depth), list(paths[:count])

    return _search(answers, width, lambda chances: max(candidates(chances))[1], cost)


def round_starts(answers: Iterable[AnswerRanks], tree: Iterable[RankPath]) -> Iterator[RankPath]:
    """Yield the true path of each round that `tree` would have."""
    paths = set(tree)
    for ranks in answers:
        at = 0
        while at < len(ranks):
            yield (path := ranks[at])
            at += 1 + sum(path[:depth] in paths for depth in range(1, len(path) + 1))


def _search(
    answers: Sequence[AnswerRanks],
    width: int,
    pick: Callable[["_Chances"], list[RankPath]],
    cost: Cost,
) -> list[RankPath]:
    everywhere = Counter(chain.from_iterable(answers))
    starts, tried = everywhere, []
    for _ in range(_PASSES):
        weights = {
            path: starts[path] + _OTHER_ROOTS * (count - starts[path])
            for path, count in everywhere.items()
        }
        tree = pick(_Chances(weights, width))
        starts = Counter(round_starts(answers, tree))
        tried.append((starts.total() * cost(len(tree), max(map(len, tree))), tree))
    return sorted(min(tried)[1], key=lambda path: (len(path), path))


class _Chances:
    """The share of rounds that reach each node. Rare nodes lean on their level's mean rates."""

    def __init__(self, weights: dict[RankPath, float], width: int) -> None:
        self._width = width
        self._reached = defaultdict[RankPath, float](float)
        self._at_depth = defaultdict[int, float](float)
        self._by_rank = defaultdict[tuple[int, int], float](float)
        for path, weight in weights.items():
            for depth in range(len(path) + 1):
                self._reached[path[:depth]] += weight
                self._at_depth[depth] += weight
            for depth, rank in enumerate(path):
                self._by_rank[depth, rank] += weight

    def best_first(self, levels: int) -> Iterator[tuple[RankPath, float]]:
        """A node comes after its parent, and after its sibling of the rank before."""
        heap: list[tuple[float, RankPath, float]] = []

        def offer(path: RankPath, above: float) -> None:
            if len(path) <= levels and path[-1] < self._width:
                heapq.heappush(heap, (-above * self._given_parent(path), path, above))

        offer((0,), 1.0)
        while heap:
            negated, path, above = heapq.heappop(heap)
            yield path, -negated
            offer((*path, 0), -negated)
            offer((*path[:-1], path[-1] + 1), above)

    def _given_parent(self, path: RankPath) -> float:
        depth, rank = len(path) - 1, path[-1]
        unseen = 0.5 ** (rank + 2)  # Without any data, each rank is half as likely as the last.
        mean = (self._by_rank[depth, rank] + unseen) / (self._at_depth[depth] + 1)
        return (self._reached[path] + _PRIOR * mean) / (self._reached[path[:-1]] + _PRIOR)
