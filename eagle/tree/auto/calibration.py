"""Turn the drafters' probabilities into chances of acceptance, by counting hits while decoding.

A drafter's probability is only a claim. A head that was trained on another target may be sure and
wrong, and under greedy decoding a drafter's top token is accepted more often than its probability
says. So each proposed token is put in a bin with similar proposals, and its probability p becomes

    chance = p * (hits + prior) / (predicted hits + prior)

where `hits` counts the bin's recent proposals that were the target's token, and `predicted hits` is
the sum of their probabilities.

Calibration's job is to protect against a bad drafter. It is the only way in which rejected drafts
make later trees smaller. Without it, a drafter that is confident but wrong would never be turned
off. With a head whose probabilities are already right, calibration changes the speed very little.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from eagle.core.frontier import Proposals, merged_probability

# These edges divide the probabilities into ranges. The last edge gives a probability of exactly 1
# its own range, which holds the tokens that a grammar forces.
_PROBABILITY_EDGES = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
_CONFIDENT = 0.5  # A drafter is confident of a token if it gives it more than this probability.
_DECAY = 0.995  # A bin's counts are multiplied by this whenever it gets a new sample.
_PRIOR = 0.5  # Each bin starts as if it had predicted and scored this many hits.
# The chances of a node's children sum to at most this, because the target may pick none of them.
_MAX_CHANCE = 0.98
_KEPT_AT_FORGETTING = 0.25  # `forget` keeps this share of a drafter's counts.


class _Bin(NamedTuple):
    """A group of similar proposals, whose probabilities are corrected by the same factor."""

    drafters: frozenset[str]  # These drafters proposed the token.
    probability_range: int  # The index of its probability's range in `_PROBABILITY_EDGES`.
    is_disputed: bool  # A drafter outside `drafters` is confident of a different token.


@dataclass(slots=True)
class _Counts:
    """One bin's real and predicted hits, with older samples weighted less."""

    hits: float = 0.0
    predicted_hits: float = 0.0


class Calibration:
    """The record of how often the drafters were right, which corrects their probabilities."""

    def __init__(self) -> None:
        self._counts: dict[_Bin, _Counts] = defaultdict(_Counts)

    def chances(self, proposals: Proposals) -> dict[int, float]:
        """Return, for each token proposed at one node, the chance that the target picks it.

        The chances are scaled down, if necessary, so that their sum stays under 1.
        """
        if not proposals:
            return {}
        chances = {
            token: min(_MAX_CHANCE, probability * self._factor(bin_))
            for token, bin_, probability in _sort_into_bins(proposals)
        }
        excess = sum(chances.values()) / _MAX_CHANCE
        if excess <= 1:
            return chances
        return {token: chance / excess for token, chance in chances.items()}

    def chances_as_only_drafter(self, drafter: str, probabilities: Iterable[float]) -> list[float]:
        """Return the chances of acceptance of some tokens that only `drafter` proposes.

        This assumes that no other drafter is confident of a different token.
        """
        drafters = frozenset([drafter])
        factors = [
            self._factor(_Bin(drafters, probability_range, is_disputed=False))
            for probability_range in range(len(_PROBABILITY_EDGES) + 1)
        ]
        return [min(_MAX_CHANCE, p * factors[bisect(_PROBABILITY_EDGES, p)]) for p in probabilities]

    def learn(self, proposals: Proposals, target_token: int) -> None:
        """Record which of one node's `proposals` was `target_token`, and which were not.

        The node lies on the accepted path. Proposals that were left out of the tree count too.
        """
        for token, bin_, probability in _sort_into_bins(proposals):
            hit = 1.0 if token == target_token else 0.0
            counts = self._counts[bin_]
            counts.hits = _DECAY * counts.hits + hit
            counts.predicted_hits = _DECAY * counts.predicted_hits + probability

    def forget(self, drafter: str) -> None:
        """Shrink a drafter's counts, so that a change in its accuracy shows quickly."""
        for bin_, counts in self._counts.items():
            if drafter in bin_.drafters:
                counts.hits *= _KEPT_AT_FORGETTING
                counts.predicted_hits *= _KEPT_AT_FORGETTING

    def _factor(self, bin_: _Bin) -> float:
        """Return the factor that corrects the probabilities in a bin."""
        counts = self._counts[bin_]
        return (counts.hits + _PRIOR) / (counts.predicted_hits + _PRIOR)


def _sort_into_bins(proposals: Proposals) -> list[tuple[int, _Bin, float]]:
    """Return each token that was proposed at one node, with its bin and its probability.

    If several drafters proposed a token, their probabilities are merged as 1 - (1 - p1)(1 - p2)...
    """
    confident_drafters = set()
    for by_drafter in proposals.values():
        for drafter, probability in by_drafter.items():
            if probability > _CONFIDENT:
                confident_drafters.add(drafter)

    binned = []
    for token, by_drafter in proposals.items():
        drafters = frozenset(by_drafter)
        probability = merged_probability(by_drafter)
        probability_range = bisect(_PROBABILITY_EDGES, probability)
        is_disputed = not confident_drafters.issubset(drafters)
        binned.append((token, _Bin(drafters, probability_range, is_disputed), probability))
    return binned
