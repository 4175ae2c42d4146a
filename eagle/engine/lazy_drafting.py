"""Let a drafter pause. It reads the tokens that it missed when it is next asked for a guess."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.tensors import to_device


class LazyDrafting(Drafting):
    def __init__(self, drafting: Drafting, slack: int) -> None:
        """Catching up pads each row to the longest. The cache has room for `slack` such tokens."""
        self._drafting, self._slack = drafting, slack
        self._missed: list[Committed] = []
        self._counts: Sequence[int] = ()

    def advance(self, committed: Committed) -> None:
        if self._missed:
            self._counts = [a + b for a, b in zip(self._counts, committed.counts, strict=True)]
            self._missed[-1] = replace(self._missed[-1], verified_tokens=None, verified_logits=None)
        else:
            self._counts = committed.counts
        self._missed.append(committed)
        if max(self._counts) - min(self._counts) > self._slack:
            self._catch_up()

    def guess(self) -> Guess:
        self._catch_up()
        return self._drafting.guess()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)

    def join(self, other: Self) -> None:
        self._catch_up()
        other._catch_up()
        self._drafting.join(other._drafting)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._catch_up()
        self._drafting.keep_rows(rows)

    def _catch_up(self) -> None:
        if len(self._missed) > 1:
            joined = {name: self._joined(name) for name in ("tokens", "next_tokens", "features")}
            last, encoded = self._missed[-1], self._missed[0].encoded
            self._missed = [replace(last, counts=self._counts, encoded=encoded, **joined)]
        if self._missed:
            self._drafting.advance(self._missed.pop())

    def _joined(self, name: str) -> Tensor:
        parts = [getattr(each, name) for each in self._missed]
        kept = [
            [column < count for count in each.counts]
            for each, part in zip(self._missed, parts, strict=True)
            for column in range(part.shape[1])
        ]
        joined = torch.cat(parts, 1)
        tokens = joined[to_device(kept, joined.device, torch.bool).T]
        return pad_sequence(list(tokens.split(list(self._counts))), batch_first=True)
