"""Attention for training, over texts that lie end to end in one row, without padding.

A column is an index along that row. No token attends to a token of another text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from eagle.nn.ranges import RangeAttention, Ranges, attend_in_tiles


class Causal(Protocol):
    """A function that applies causal attention to whole texts. `Head.unroll` takes one."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, /) -> Tensor:
        """Let each token attend to its own text, up to and including itself.

        `query` and the result are [rows, heads, tokens, head_dim]. `key` and `value` are
        [rows, kv_heads, tokens, head_dim], where `kv_heads` divides `heads`. The scores are divided
        by the square root of `head_dim`, and no position embedding is applied.
        """


def torch_causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Apply causal attention to a batch in which each row is one text."""
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@dataclass(frozen=True)
class Packing:
    """The layout of a row of packed texts. Calling it applies causal attention within each text.

    The tensors that describe the layout stay on the CPU, so that making them waits for no device.
    """

    lengths: Sequence[int]
    """The number of tokens in each text, in the order of the row."""
    attention: RangeAttention = attend_in_tiles
    """The function that computes attention, which a back end supplies."""
    recomputes: bool = False
    """Whether `run` saves memory by computing its activations again in the backward pass."""

    @staticmethod
    def of(causal: Causal, tokens: Tensor) -> "Packing":
        """Return `causal` if it is a `Packing`. Otherwise treat each row of `tokens` as a text."""
        if isinstance(causal, Packing):
            return causal
        return Packing([tokens.shape[1]] * len(tokens))

    @cached_property
    def positions(self) -> Tensor:
        """The position of each column's token in its text, as [columns]."""
        lengths = torch.tensor(self.lengths, device="cpu")
        text_starts = lengths.cumsum(0) - lengths
        start_of_column = text_starts.repeat_interleave(lengths)
        return torch.arange(len(start_of_column), device="cpu") - start_of_column

    def ranges_up_to(self, columns: Tensor, ahead: Tensor | int, window: int | None) -> Ranges:
        """Return the key ranges in which query i sees its text up to `columns[i]`, inclusive.

        Query i stands `ahead` positions after the token in `columns[i]`. That distance matters only
        under a sliding `window`, which counts back from the query's position.
        """
        first = columns - self.positions[columns]
        end = columns + 1
        if window:
            window_start = end + ahead - window
            first = first.maximum(window_start).minimum(end)
        return Ranges(first, end)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None = None
    ) -> Tensor:
        """Attend causally within each text. The tensors are [1, heads, columns, head_dim]."""
        columns = torch.arange(query.shape[2], device="cpu")
        visible_ranges = self.ranges_up_to(columns, ahead=0, window=window)
        no_draft_keys = ()
        return self.attention(query, visible_ranges, (key, value), no_draft_keys)

    def run(self, module: nn.Module, *inputs: Any) -> Tensor:
        """Return `module(*inputs)`, with gradient checkpointing if `recomputes` is set."""
        if not (self.recomputes and torch.is_grad_enabled()):
            return module(*inputs)
        # In mixed-precision training, the module may hold lower-precision weights during the
        # forward pass only. They are captured here, so that the backward pass recomputes the
        # activations with the same weights.
        weights = dict(module.named_parameters())
        return checkpoint(torch.func.functional_call, module, weights, inputs, use_reentrant=False)


class PackedAttention:
    """The attention (an `Attend`) that a target uses on packed texts. It keeps no cache."""

    def __init__(
        self, packing: Packing, windows: Sequence[int | None], device: torch.device
    ) -> None:
        """Attend within the texts of `packing`. `windows` holds each layer's sliding window."""
        self._packing = packing
        self._windows = windows
        self.positions = packing.positions[None].to(device, non_blocking=True)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._packing(query, key, value, self._windows[layer])
