"""Texts that lie end to end in one row, without padding. No token attends to another text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from eagle.backends.cuda.flash import Causal
from eagle.nn.ranges import RangeAttention, Ranges, attend_in_tiles


@dataclass(frozen=True)
class Packing:
    """It is the `Causal` attention of its row. Its own tensors are on the CPU."""

    lengths: Sequence[int]
    attention: RangeAttention = attend_in_tiles
    recomputes: bool = False  # `run` keeps no activations for the backward pass.

    @staticmethod
    def of(causal: Causal, tokens: Tensor) -> "Packing":
        """Under any other attention, each row of `tokens` is one text."""
        return causal if isinstance(causal, Packing) else Packing([tokens.shape[1]] * len(tokens))

    @cached_property
    def positions(self) -> Tensor:
        """Each column's position in its own text."""
        lengths = torch.tensor(self.lengths, device="cpu")
        firsts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        return torch.arange(len(firsts), device="cpu") - firsts

    def up_to(self, columns: Tensor, ahead: Tensor | int, window: int | None) -> Ranges:
        """Each query sees a text up to one of `columns`. It stands `ahead` positions after that."""
        first, end = columns - self.positions[columns], columns + 1
        if window:
            first = first.maximum(end + ahead - window).minimum(end)
        return Ranges(first, end)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None = None
    ) -> Tensor:
        ranges = self.up_to(torch.arange(query.shape[2], device="cpu"), 0, window)
        return self.attention(query, ranges, (key, value), ())

    def run(self, module: nn.Module, *inputs: Any) -> Tensor:
        if not (self.recomputes and torch.is_grad_enabled()):
            return module(*inputs)
        # A back end may have put narrower weights into the module, for the forward pass only.
        weights = dict(module.named_parameters())
        return checkpoint(torch.func.functional_call, module, weights, inputs, use_reentrant=False)


class PackedAttention:
    """The `Attend` of a target's pass over packed texts. It keeps no cache."""

    def __init__(
        self, packing: Packing, windows: Sequence[int | None], device: torch.device
    ) -> None:
        self._packing, self._windows = packing, windows
        self.positions = packing.positions[None].to(device, non_blocking=True)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._packing(query, key, value, self._windows[layer])
