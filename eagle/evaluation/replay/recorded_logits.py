"""Offer a replayed drafter the target's logits for the recorded text, and note if it reads them.

In real decoding, a drafter also gets the logits at the rejected nodes, but a replay never computes
logits for rejected nodes. So if a drafter reads any logits, as the lookup drafter does, its replay
is only approximate.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess, copy_settings
from eagle.core.tensors import to_device

LogitsOf = Callable[[Tensor], Tensor]  # This turns the target's features into its logits.


class WatchedDrafter(Drafter):
    """Wraps a drafter, and sets `has_read_logits` if that drafter reads the target's logits."""

    def __init__(self, drafter: Drafter, logits_of: LogitsOf) -> None:
        self._drafter = drafter
        self._logits_of = logits_of
        self.has_read_logits = False
        copy_settings(drafter, self)

    def start(self, rows: int, capacity: int) -> Drafting:
        return _WatchedDrafting(self._drafter.start(rows, capacity), self._note_and_compute_logits)

    def _note_and_compute_logits(self, features: Tensor) -> Tensor:
        self.has_read_logits = True
        return self._logits_of(features)


class _WatchedDrafting(Drafting):
    """Wraps a `Drafting`, and shows it only the accepted path as each round's verified nodes."""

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
    """A `Committed` whose verified nodes are only the accepted path, and whose logits are lazy."""

    _logits_of: LogitsOf

    @staticmethod
    def of(committed: Committed, logits_of: LogitsOf) -> Committed:
        tokens = committed.tokens  # [rows, tokens] Each row is a root and its accepted drafts.
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        is_committed = positions < to_device(committed.counts, tokens.device)[:, None]

        fields = dict(vars(committed))
        fields["verified_tokens"] = tokens.where(is_committed, -1)  # -1 marks the padding.
        fields["_logits_of"] = logits_of
        # An instance attribute named `verified_logits` would hide the cached property of that name.
        # The constructor sets such an attribute, so the object is built without it.
        del fields["verified_logits"]
        result = object.__new__(_CommittedWithLazyLogits)
        vars(result).update(fields)
        return result

    @cached_property
    def verified_logits(self) -> Tensor:
        return self._logits_of(self.features)
