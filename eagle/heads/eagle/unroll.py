"""The attention of EAGLE-3's "training-time test", which trains a head on its own guesses."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.nn.flash import Causal, torch_causal


class UnrolledAttention:
    """Gives each draft what it would see at the current level when decoding.

    The rows' tokens lie end to end in one row, so no layer runs on padding. Level 0 holds each text
    up to its last start. A deeper level holds one token for each start. That token sees the true
    features up to its start, and then its own draft's guess at each level.
    """

    def __init__(
        self, starts: Tensor, windows: Sequence[int | None], causal: Causal = torch_causal
    ) -> None:
        """`starts` [rows, columns] marks where drafts begin. Every row must have a start."""
        self._starts, self._windows, self._causal = starts, windows, causal
        needed = starts.flip(1).cumsum(1).flip(1) > 0
        self._lengths, self._counts = needed.sum(1).tolist(), starts.sum(1).tolist()
        self.rows, self.columns = needed.nonzero(as_tuple=True)  # Where each token is in the batch.
        self._level = 0
        self._seen: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    @property
    def positions(self) -> Tensor:
        return self.columns[None]

    def descend(self, state: Tensor) -> Tensor:
        """Go to the next level, and return the part of `state` [1, tokens, width] that feeds it."""
        if self._level == 0:
            begins = self._starts[self.rows, self.columns]
            self.rows, self.columns, state = (
                self.rows[begins],
                self.columns[begins],
                state[:, begins],
            )
        self._level, self.columns = self._level + 1, self.columns + 1
        return state

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = self._counts if self._level else self._lengths
        heads = (each.split(sizes, 2) for each in (query, key, value))
        rows = enumerate(zip(self.columns.split(sizes), *heads, strict=True))
        return torch.cat([self._in_row(layer, row, *own) for row, own in rows], 2)

    def _in_row(
        self, layer: int, row: int, columns: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        seen, level, length = (
            self._seen.setdefault((layer, row), []),
            self._level,
            self._lengths[row],
        )
        seen.append((key, value))
        window = self._windows[layer] or length + level
        if level == 0 and window >= length:
            return self._causal(query, key, value)
        distance = columns[:, None] - torch.arange(length, device=columns.device)
        own = columns[:, None] == columns
        guesses = [own & (back < window) for back in reversed(range(level))]
        visible = torch.cat([(distance >= level) & (distance < window), *guesses], 1)
        # With grouped heads and a mask, a GPU would hold all the scores. So the keys are repeated.
        groups = query.shape[1] // key.shape[1]
        keys, values = (
            torch.cat(parts, 2).repeat_interleave(groups, 1) for parts in zip(*seen, strict=True)
        )
        return F.scaled_dot_product_attention(query, keys, values, visible)
