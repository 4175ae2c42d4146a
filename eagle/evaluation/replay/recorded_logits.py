"""Give drafters the target's logits along the text, and notice whether any of them reads those.

A live round also has logits at its rejected nodes. A replay never computes them, so it is only
approximate for a drafter that reads logits at all.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.tensors import to_device


class WatchedDrafter(Drafter):
    def __init__(self, drafter: Drafter, output_layer: Callable[[Tensor], Tensor]) -> None:
        self._drafter, self._output_layer = drafter, output_layer
        self.taps, self.vocabulary = drafter.taps, drafter.vocabulary
        self.key_value_width = drafter.key_value_width
        self.abstains, self.noise_share = drafter.abstains, drafter.noise_share
        self.has_read_logits = False

    def start(self, rows: int, capacity: int) -> Drafting:
        return _WatchedDrafting(self._drafter.start(rows, capacity), self._logits)

    def _logits(self, features: Tensor) -> Tensor:
        self.has_read_logits = True
        return self._output_layer(features)


class _WatchedDrafting(Drafting):
    def __init__(self, drafting: Drafting, logits: Callable[[Tensor], Tensor]) -> None:
        self._drafting, self._logits = drafting, logits

    def advance(self, committed: Committed) -> None:
        if committed.verified_tokens is not None:
            committed = _PathOnly.of(committed, self._logits)
        self._drafting.advance(committed)

    def guess(self) -> Guess:
        return self._drafting.guess()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._drafting.keep_rows(rows)


class _PathOnly(Committed):
    """Its verified nodes are the accepted path. Their logits are computed at the first read."""

    _compute: Callable[[Tensor], Tensor]

    @staticmethod
    def of(committed: Committed, logits: Callable[[Tensor], Tensor]) -> Committed:
        tokens = committed.tokens
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        is_kept = columns < to_device(committed.counts, tokens.device)[:, None]
        own: dict[str, Any] = {"verified_tokens": tokens.where(is_kept, -1), "_compute": logits}
        result = object.__new__(_PathOnly)
        vars(result).update(vars(committed) | own)
        del vars(result)["verified_logits"]
        return result

    @cached_property
    def verified_logits(self) -> Tensor:
        return self._compute(self.features)
