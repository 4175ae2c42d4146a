"""A drafter that guesses the tokens which have followed the same token earlier in the text.

    q(next | token) = count(token, next) / count(token, any token)

A drafter is two classes. The `Drafter` is made once, and would hold any weights. For each batch it
starts a `Drafting`, on which the engine calls, in every round:

    advance(committed)          the target has kept these tokens
    guess()                     what may follow each of the tree's deepest nodes, the frontier?
    descend(parents, tokens)    these children are the new frontier; another `guess` follows

Try it from this folder:

    eagle generate "Say 'hip hip hooray' five times." --drafter bigram_drafter:BigramDrafter
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from eagle.drafters import Committed, DraftContext, Drafter, Drafting, Guess

UNSEEN_COUNT = 1e-6  # With this count for unseen pairs, a new token gets a uniform guess.


class BigramDrafter(Drafter):
    """The part of the drafter that all batches share."""

    joins = True  # `Bigrams` defines `join`, so new requests can join a running batch.

    def __init__(self, context: DraftContext) -> None:
        self.vocab_size = context.vocab_size

    def start(self, rows: int, capacity: int) -> Drafting:
        return Bigrams(rows, self.vocab_size)


class Bigrams(Drafting):
    """The drafter's state for one batch. Each row of the batch is one request."""

    def __init__(self, rows: int, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        # successors[row][token] counts the tokens that have followed `token` in the row's text.
        self.successors: list[dict[int, Counter[int]]] = [defaultdict(Counter) for _ in range(rows)]
        # frontier[row] lists the tokens of the deepest nodes of the row's tree.
        self.frontier: list[list[int]] = []

    def advance(self, committed: Committed) -> None:
        """Count the pairs in the newly committed tokens, and reset the frontier to the root."""
        self.frontier = []
        for row, count in enumerate(committed.counts):
            tokens = committed.tokens[row, :count].tolist()
            next_tokens = committed.next_tokens[row, :count].tolist()
            for token, next_token in zip(tokens, next_tokens, strict=True):
                self.successors[row][token][next_token] += 1

            root = next_tokens[-1]  # The text's last token is the root of the next tree.
            self.frontier.append([root])

    def guess(self) -> Guess:
        """Return the log-probabilities [rows, nodes, vocab] of the token after each node."""
        num_rows = len(self.frontier)
        num_nodes = len(self.frontier[0])  # Every row's frontier has the same size.
        counts = torch.full((num_rows, num_nodes, self.vocab_size), UNSEEN_COUNT)

        for row, tokens in enumerate(self.frontier):
            for node, token in enumerate(tokens):
                for next_token, count in self.successors[row][token].items():
                    counts[row, node, next_token] = count

        # The softmax of the counts' logarithms divides each count by their sum.
        return Guess(counts.log().log_softmax(-1))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Move the frontier down. A bigram needs only a node's own token, and not its parent."""
        self.frontier = tokens.tolist()

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep only these rows, because the other requests have left the batch."""
        self.successors = [self.successors[row] for row in rows]
        self.frontier = [self.frontier[row] for row in rows]

    def join(self, other: Self) -> None:
        """Append the rows of requests that join the batch."""
        self.successors += other.successors
        self.frontier += other.frontier
