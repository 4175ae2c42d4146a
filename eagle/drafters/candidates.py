"""Pack the guesses of a drafter that works on Python lists, such as lookup, into tensors."""

import math
from collections.abc import Sequence
from operator import itemgetter

import torch

from eagle.core.drafter import Guess

MAX_CANDIDATES = 9  # A guess holds this many tokens for each node.

Candidates = dict[int, float]  # This maps each token that may follow a node to its probability.


def best_candidates(candidates: Candidates, count: int) -> list[tuple[int, float]]:
    """Return the `count` likeliest of a node's candidates, with their log-probabilities."""
    likeliest = sorted(candidates.items(), key=itemgetter(1), reverse=True)[:count]
    return [(token, math.log(probability)) for token, probability in likeliest if probability > 0]


def as_guess(candidates: Sequence[Candidates], rows: int, device: torch.device) -> Guess:
    """Return a `Guess` of each node's first `MAX_CANDIDATES` candidates.

    `candidates` lists the frontier's nodes row by row, and every row has equally many. A node with
    fewer candidates is padded with tokens of probability 0.
    """
    tokens = []
    probabilities = []
    for node_candidates in candidates:
        padding = [0] * (MAX_CANDIDATES - len(node_candidates))
        tokens.append([*node_candidates.keys(), *padding][:MAX_CANDIDATES])
        probabilities.append([*node_candidates.values(), *padding][:MAX_CANDIDATES])

    shape = (rows, -1, MAX_CANDIDATES)
    log_probabilities = torch.tensor(probabilities, dtype=torch.float32, device=device).log()
    return Guess(log_probabilities.view(shape), torch.tensor(tokens, device=device).view(shape))
