"""Draft with an EAGLE head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from eagle.core._block import Block, last_of, take
from eagle.core._drafter import Committed, Drafter, Drafting, Guess
from eagle.heads._head import AttentionHead
from eagle.nn._cache import KVCache


@dataclass
class EagleDrafter(Drafter):
    """A head with the embeddings before it and the output layer after it."""

    head: AttentionHead
    embed: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]
    ids: Tensor  # the target id of each logit
    dtype: torch.dtype
    taps: Sequence[int] = ()
    joins = True

    def __post_init__(self) -> None:
        self.vocabulary = frozenset(self.ids.tolist())

    def start(self, rows: int, capacity: int) -> "EagleDrafting":
        like = self.ids.new_empty(0, dtype=self.dtype)
        return EagleDrafting(self, KVCache(self.head.config.shape, rows, capacity, like))


class EagleDrafting(Drafting):
    """The cache's prefix only ever sees the target's true features.

    The head's guesses stay in scratch slots and are overwritten. Keeping them would leave the
    output right and quietly cost a tenth of the acceptance.
    """

    _states: Tensor  # [rows, nodes, hidden] the head's, at the frontier
    _block: Block

    def __init__(self, drafter: EagleDrafter, cache: KVCache) -> None:
        self._drafter, self._cache = drafter, cache

    def advance(self, committed: Committed) -> None:
        head, embed = self._drafter.head, self._drafter.embed
        tokens, features = committed.next_tokens, committed.features
        predicted = [
            head(embed(tokens[:, columns]), head.project(features[:, columns]), attend)
            for columns, attend in self._cache.extend(committed.counts)
        ]
        self._start_at(last_of(torch.cat(predicted, 1), committed.counts))

    def guess(self) -> Guess:
        logits = self._drafter.logits(self._drafter.head.readout(self._states))
        return Guess(logits.float().log_softmax(-1), self._drafter.ids)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._block = self._block.below(parents, self._depth)
        self._states = self._drafter.head(
            self._drafter.embed(tokens),
            take(self._states, parents),
            self._cache.attention(self._block),
        )
        self._depth += 1

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        self._start_at(torch.cat([self._states, other._states]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._start_at(self._states[list(rows)])

    def _start_at(self, roots: Tensor) -> None:
        self._states, self._depth, self._block = roots, 0, Block.empty(len(roots), roots.device)
