"""Give a replayed drafter the target's logits along the text, and notice whether it reads them.

A live round also has logits at its rejected nodes, which a replay never computes. The replay of a
drafter that reads logits at all, as the lookup drafter does, is therefore only approximate.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.tensors import to_device

LogitsOf = Callable[[Tensor], Tensor]  # This turns the target's features into its logits.


class WatchedDrafter(Drafter):
    """Wraps a drafter, and sets `has_read_logits` if that drafter reads the target's logits."""

    def __init__(self, drafter: Drafter, logits_of: LogitsOf) -> None:
        self._drafter = drafter
        self._logits_of = logits_of
        self.has_read_logits = False

        self.taps = drafter.taps
        self.vocabulary = drafter.vocabulary
        self.key_value_width = drafter.key_value_width
        self.abstains = drafter.abstains
        self.noise_share = drafter.noise_share

    def start(self, rows: int, capacity: int) -> Drafting:
        return _WatchedDrafting(self._drafter.start(rows, capacity), self._note_and_compute_logits)

    def _note_and_compute_logits(self, features: Tensor) -> Tensor:
        self.has_read_logits = True
        return self._logits_of(features)


class _WatchedDrafting(Drafting):
    """Passes every call on, but replaces each round's verified nodes with the accepted path."""

    def __init__(self, drafting: Drafting, logits_of: LogitsOf) -> None:
        self._drafting = drafting
        self._logits_of = logits_of

    def advance(self, committed: Committed) -> None:
        follows_a_round = committed.verified_tokens is not None
        if follows_a_round:
            committed = _CommittedWithLazyLogits.of(committed, self._logits_of)
        self._drafting.advance(committed)

    def guess(self) -> Guess:
        return self._drafting.guess()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._drafting.keep_rows(rows)


class _CommittedWithLazyLogits(Committed):
    """A `Committed` whose verified nodes are only the accepted path, with logits made on demand."""

    _logits_of: LogitsOf

    @staticmethod
    def of(committed: Committed, logits_of: LogitsOf) -> Committed:
        tokens = committed.tokens  # [rows, n]
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        is_committed = columns < to_device(committed.counts, tokens.device)[:, None]

        fields = dict(vars(committed))
        fields["verified_tokens"] = tokens.where(is_committed, -1)
        fields["_logits_of"] = logits_of
        # A stored value would hide the property below, and the constructor would store one.
        del fields["verified_logits"]
        result = object.__new__(_CommittedWithLazyLogits)
        vars(result).update(fields)
        return result

    @cached_property
    def verified_logits(self) -> Tensor:
        return self._logits_of(self.features)
