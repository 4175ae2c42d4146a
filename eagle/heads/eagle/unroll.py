"""The attention of EAGLE-3's "training-time test", which trains a head on its own guesses."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.nn.flash import Causal, torch_causal


class UnrolledAttention:
    """Gives every column of a text what a draft at the current level would see when decoding.

    At level k, column t sees the true features up to column t - k, and then one guess from each
    level above it. Each call for a layer is the next level.
    """

    def __init__(
        self, columns: Tensor, windows: Sequence[int | None], causal: Causal = torch_causal
    ) -> None:
        self._windows = windows
        self.positions, self._causal = columns[None], causal
        self._distance = columns[:, None] - columns
        self._seen: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        seen = self._seen.setdefault(layer, [])
        level = len(seen)
        seen.append((key, value))
        window = self._windows[layer] or len(self._distance)
        if level == 0 and window >= len(self._distance):
            return self._causal(query, key, value)
        guesses = [self._distance == back for back in reversed(range(level))]
        near = self._distance < window
        visible = torch.cat([each & near for each in (self._distance >= level, *guesses)], 1)
        # With grouped heads and a mask, a GPU would hold all the scores. So the keys are repeated.
        groups = query.shape[1] // key.shape[1]
        keys, values = (
            torch.cat(parts, 2).repeat_interleave(groups, 1) for parts in zip(*seen, strict=True)
        )
        return F.scaled_dot_product_attention(query, keys, values, visible)
