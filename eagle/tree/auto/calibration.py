"""Turn the drafters' probabilities into chances of acceptance, by counting hits while decoding."""

from bisect import bisect
from collections import defaultdict

from eagle.core.frontier import Proposals, merged_probability

_BIN_EDGES = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)  # A token that a grammar forces has its own bin.
_DECAY = 0.995  # A bin's counts are multiplied by this for each new sample.
_PRIOR = 0.5  # Each bin starts as if it had predicted and scored this many hits.
_MAX_CHANCE = 0.98
_CONFIDENT = 0.5

# A bin is a token's drafters, the range of its probability, and whether another drafter is
# confident of a different token.
_Bin = tuple[frozenset[str], int, bool]


class Calibration:
    """Each bin multiplies its probabilities by its actual hits over its predicted hits."""

    def __init__(self) -> None:
        self._counts: dict[_Bin, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def alone(self, drafter: str, probability: float) -> float:
        """Return the chance of a token that only `drafter` proposes."""
        key = frozenset([drafter]), bisect(_BIN_EDGES, probability), False
        return self._scaled(key, probability)

    def chances(self, proposals: Proposals) -> dict[int, float]:
        """Return each child's chance of being the target's token. They add up to less than 1."""
        chances = {token: self._scaled(key, p) for token, key, p in _binned(proposals)}
        excess = sum(chances.values()) / _MAX_CHANCE
        return {token: each / excess for token, each in chances.items()} if excess > 1 else chances

    def learn(self, proposals: Proposals, right: int) -> None:
        """Count every proposal at a node that was reached, whether or not it was verified."""
        for token, key, probability in _binned(proposals):
            counts = self._counts[key]
            counts[:] = counts[0] * _DECAY + (token == right), counts[1] * _DECAY + probability

    def forget(self, drafter: str) -> None:
        """Shrink a drafter's counts, so that a change in its accuracy shows quickly."""
        for key, counts in self._counts.items():
            if drafter in key[0]:
                counts[:] = (count / 4 for count in counts)

    def _scaled(self, key: _Bin, probability: float) -> float:
        hits, predicted = self._counts[key]
        return min(_MAX_CHANCE, probability * (hits + _PRIOR) / (predicted + _PRIOR))


def _binned(proposals: Proposals) -> list[tuple[int, _Bin, float]]:
    confident = {name for each in proposals.values() for name, p in each.items() if p > _CONFIDENT}
    binned = []
    for token, by_drafter in proposals.items():
        drafters, probability = frozenset(by_drafter), merged_probability(by_drafter)
        key = drafters, bisect(_BIN_EDGES, probability), not confident <= drafters
        binned.append((token, key, probability))
    return binned
