"""Search for the static tree that would have needed the fewest rounds, or the least time.

A token's *rank* is its place among the drafter's guesses, where 0 is the likeliest. A *rank path*
names a node of a tree: (0, 2) is the third guess after the likeliest first guess. `ranks.py`
records a *true path* for every token of some finished answers. That path holds the ranks of the
tokens that really followed, as far as the drafter guessed them.

A node's probability is the chance that the true path from a round's root passes through that node.
Tau, the mean number of tokens that a round emits, is therefore:

    tau = 1 + the sum of the probabilities of the tree's nodes

A child is never likelier than its parent, so taking the likeliest nodes first gives a tree, and
that tree is the best of its size. The probabilities depend on where rounds start, however. Rounds
mostly start where the drafter has just missed, which depends on the tree. So the search is repeated
a few times. Each pass estimates the probabilities mainly from the tokens at which the previous
tree's rounds started.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from eagle.evaluation.tuning.ranks import AnswerRanks, RankPath

# A cost function takes a tree's numbers of nodes and levels. It returns the cost of one round, in
# steps of plain decoding.
CostFunction = Callable[[int, int], float]
_NUM_PASSES = 4
# A token at which one of the previous tree's rounds started has a weight of 1. Every other token
# has this weight.
_WEIGHT_OF_OTHER_TOKENS = 0.25
# A node's probability is smoothed towards the mean of its level. That mean has the weight of this
# many observed rounds.
_PRIOR_ROUNDS = 8.0


def best_tree(
    answers: Sequence[AnswerRanks], nodes: int, levels: int, width: int
) -> list[RankPath]:
    """Return the tree of `nodes` nodes that needs the fewest rounds for the answers.

    The tree is at most `levels` deep, and each node has at most `width` children.
    """

    def likeliest_nodes(probabilities: _NodeProbabilities) -> list[RankPath]:
        return [path for path, _ in islice(probabilities.likeliest_first(levels), nodes)]

    # With the same cost for every round, the cheapest tree is the one with the fewest rounds.
    return _search(answers, width, likeliest_nodes, cost=lambda nodes, levels: 1.0)


def fastest_tree(
    answers: Sequence[AnswerRanks], cost: CostFunction, max_nodes: int, levels: int, width: int
) -> list[RankPath]:
    """Return the tree that yields the most tokens for its cost.

    It has at most `max_nodes` nodes and `levels` levels. A node has at most `width` children.
    """

    def fastest_candidate(probabilities: _NodeProbabilities) -> list[RankPath]:
        candidates = []
        for max_depth in range(1, levels + 1):
            # For every n, the n likeliest nodes form a candidate tree.
            tree: list[RankPath] = []
            expected_accepted = 0.0
            depth = 0
            for path, probability in islice(probabilities.likeliest_first(max_depth), max_nodes):
                tree = [*tree, path]
                expected_accepted += probability
                depth = max(depth, len(path))
                speedup = (1 + expected_accepted) / cost(len(tree), depth)
                candidates.append((speedup, tree))
        _, fastest = max(candidates)
        return fastest

    return _search(answers, width, fastest_candidate, cost)


def round_starts(answers: Iterable[AnswerRanks], tree: Iterable[RankPath]) -> Iterator[RankPath]:
    """Simulate decoding with a static tree, and yield each round's true path.

    That path holds the drafter's rank of each token that really follows the round's root.
    """
    nodes = set(tree)
    for ranks in answers:
        position = 0
        while position < len(ranks):
            path = ranks[position]
            yield path
            accepted = [depth for depth in range(1, len(path) + 1) if path[:depth] in nodes]
            position += len(accepted) + 1


def _search(
    answers: Sequence[AnswerRanks],
    width: int,
    choose_tree: Callable[["_NodeProbabilities"], list[RankPath]],
    cost: CostFunction,
) -> list[RankPath]:
    """Alternate between choosing a tree and simulating its rounds. Return the cheapest tree."""
    at_all_tokens = Counter(chain.from_iterable(answers))
    at_round_starts = at_all_tokens
    candidates = []
    for _ in range(_NUM_PASSES):
        weights = {}
        for path, count in at_all_tokens.items():
            starts = at_round_starts[path]
            weights[path] = starts + _WEIGHT_OF_OTHER_TOKENS * (count - starts)
        tree = choose_tree(_NodeProbabilities(weights, width))

        at_round_starts = Counter(round_starts(answers, tree))
        num_rounds = at_round_starts.total()
        depth = max(len(path) for path in tree)
        candidates.append((num_rounds * cost(len(tree), depth), tree))

    _, cheapest = min(candidates)
    return sorted(cheapest, key=lambda path: (len(path), path))


class _NodeProbabilities:
    """Estimates the probability that a round's true path passes through each possible node.

    A true path holds the drafter's rank of the correct token at each level. `weights` holds how
    often each such path was seen. A node that was seldom reached has too few counts for a good
    estimate, so the estimate is smoothed towards the mean of the nodes with the same level and
    rank.
    """

    def __init__(self, weights: dict[RankPath, float], width: int) -> None:
        """`weights` maps each true path to a weighted count of the tokens that have that path."""
        self._width = width
        self._reached_node = defaultdict[RankPath, float](float)
        self._reached_depth = defaultdict[int, float](float)
        self._took_rank_at_depth = defaultdict[tuple[int, int], float](float)
        for path, weight in weights.items():
            for depth in range(len(path) + 1):
                self._reached_node[path[:depth]] += weight
                self._reached_depth[depth] += weight
            for depth, rank in enumerate(path):
                self._took_rank_at_depth[depth, rank] += weight

    def likeliest_first(self, levels: int) -> Iterator[tuple[RankPath, float]]:
        """Yield the nodes up to a depth of `levels` with their probabilities, the likeliest first.

        A node always comes after its parent, and after any siblings that the drafter prefers to it.
        """
        # The heap pops its smallest entry, so each entry starts with the negated probability.
        candidates: list[tuple[float, RankPath, float]] = []

        def add_candidate(path: RankPath, parent_probability: float) -> None:
            if len(path) <= levels and path[-1] < self._width:
                probability = parent_probability * self._probability_given_parent(path)
                heapq.heappush(candidates, (-probability, path, parent_probability))

        add_candidate((0,), parent_probability=1.0)
        while candidates:
            negated_probability, path, parent_probability = heapq.heappop(candidates)
            probability = -negated_probability
            yield path, probability

            first_child = (*path, 0)
            next_sibling = (*path[:-1], path[-1] + 1)
            add_candidate(first_child, probability)
            add_candidate(next_sibling, parent_probability)

    def _probability_given_parent(self, path: RankPath) -> float:
        """Return the probability that a round reaches a node, given that it reaches the parent."""
        parent = path[:-1]
        depth = len(parent)
        rank = path[-1]
        # Without any data, rank 0 has a probability of 1/4, and each later rank half as much.
        default_rate = 0.5 ** (rank + 2)
        took_rank = self._took_rank_at_depth[depth, rank]
        level_rate = (took_rank + default_rate) / (self._reached_depth[depth] + 1)

        smoothed_count = self._reached_node[path] + _PRIOR_ROUNDS * level_rate
        return smoothed_count / (self._reached_node[parent] + _PRIOR_ROUNDS)
