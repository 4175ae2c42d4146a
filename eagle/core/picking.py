"""The interface of a *picker*, a back end's kernel that chooses tokens from logits on the host.

In torch, finding a node's best tokens or sampling one takes about twenty small operations. On a CPU
they cost as much as the head's own matrix products. A picker does the same work in one call.
`tree_ops.best_children` and `rule.target_tokens` are the plain definitions.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_PICKS = 10  # A picker finds at most this many tokens after each node.

BestTokens = list[list[list[tuple[int, float]]]]
"""For each row and each node, the best next tokens with their log-probabilities, best first.

A token of probability 0 is left out, so a node may have fewer tokens than were asked for.
"""


class RankingNoise(NamedTuple):
    """The target's Gumbel noise at one position, with which a drafter ranks its tokens.

    A token is ranked by `logit + temperature * share * noise`.
    """

    keys: Tensor
    """`[rows, 1]` The hashes from which the noise is computed, as `Noise.keys` returns them."""
    temperature: float
    share: float
    """The drafter's `noise_share`."""


class Picker(Protocol):
    """Chooses among one vocabulary's tokens. `logits` is always `[rows, nodes, vocab]`."""

    def best(self, logits: Tensor, count: int, noise: RankingNoise | None = None) -> BestTokens:
        """Return each node's `count` best tokens, and their log-probabilities after a softmax."""

    def sample(self, logits: Tensor, keys: Tensor, temperature: float) -> Tensor:
        """Return the token `[rows, nodes]` that Gumbel noise draws after each node.

        `keys` `[rows, nodes]` holds the hash from which each node's noise is computed.
        """

    def read(self, picks: Tensor, count: int) -> BestTokens:
        """Return the first `count` tokens of `picks`, which `Tracer.pick` made inside a program."""
