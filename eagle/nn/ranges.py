"""Attention in which each query sees ranges of keys. Its memory is linear in the length.

Training needs it for conversations that lie end to end, for the unrolled levels of an EAGLE head,
and for blocks. The ranges stay on the CPU, so that nothing here waits for a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

KeysAndValues = tuple[Tensor, Tensor]  # Each is [1, kv_heads, tokens, head_dim].
TILE = {"cpu": 128, "other": 512}  # This many queries attend at a time.
KEPT_KEYS = 1024  # A tile that sees more of the context keeps no mask, and is computed again.


@dataclass(frozen=True)
class Ranges:
    """Query n sees the context's keys from `first[n]` to before `end[n]`.

    The queries may also have sets of keys of their own, with one key for each query. Of each set, a
    query sees the keys of its group, which is a run of `group` queries.
    """

    first: Tensor
    end: Tensor
    group: int = 1
    is_causal: bool = False  # A query does not see the later keys of its group.

    def bounds(self, context: int) -> Tensor:
        """Return both ranges as [4, queries]. The own keys' places follow those of the context."""
        queries = torch.arange(len(self.first), device="cpu")
        own_first = queries - queries % self.group
        own_end = queries + 1 if self.is_causal else own_first + self.group
        return torch.stack([self.first, self.end, context + own_first, context + own_end])


# It takes the queries [1, heads, tokens, head_dim], their ranges, the context, and the own keys.
RangeAttention = Callable[[Tensor, Ranges, KeysAndValues, Sequence[KeysAndValues]], Tensor]


def is_within(places: Tensor, bounds: Any) -> Tensor:
    first, end, own_first, own_end = bounds
    return ((places >= first) & (places < end)) | ((places >= own_first) & (places < own_end))


def attend_in_tiles(
    query: Tensor, ranges: Ranges, context: KeysAndValues, own: Sequence[KeysAndValues]
) -> Tensor:
    size = max(1, TILE["cpu" if query.is_cpu else "other"] // ranges.group) * ranges.group
    length = context[0].shape[2]
    bounds = ranges.bounds(length)
    host_tiles = bounds.split(size, 1)
    device_tiles = bounds.to(query.device, non_blocking=True).split(size, 1)
    own_tiles = [(keys.split(size, 2), values.split(size, 2)) for keys, values in own]
    mixed = []
    for n, queries in enumerate(query.split(size, 2)):
        first, end = int(host_tiles[n][0].min()), int(host_tiles[n][1].max())
        parts = [(context[0][:, :, first:end], context[1][:, :, first:end])]
        parts += [(keys[n], values[n]) for keys, values in own_tiles]
        inputs = queries, device_tiles[n], parts, [first, *[length + n * size] * len(own)]
        if end - first > KEPT_KEYS and torch.is_grad_enabled():
            mixed.append(checkpoint(_tile, *inputs, use_reentrant=False, preserve_rng_state=False))
        else:
            mixed.append(_tile(*inputs))
    return torch.cat(mixed, 2)


def _tile(query: Tensor, bounds: Tensor, parts: list[KeysAndValues], places: list[int]) -> Tensor:
    """`places` holds the place of each part's first key."""
    runs = [
        torch.arange(place, place + keys.shape[2], device=query.device)
        for place, (keys, _) in zip(places, parts, strict=True)
    ]
    visible = is_within(torch.cat(runs), bounds[..., None])
    keys, values = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    if query.is_cuda:  # With grouped heads and a mask, a GPU would hold all the scores.
        groups = query.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1)
    return F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
