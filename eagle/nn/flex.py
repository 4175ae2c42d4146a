"""Attention over ranges of keys as one kernel of torch's flex attention, for training on a GPU."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from eagle.errors import first_line
from eagle.nn.ranges import KeysAndValues, RangeAttention, Ranges, attend_in_tiles, is_within

_BLOCK = 128
_TOLERANCE = 0.05  # A relative error. Rounding in bfloat16 is ten times smaller.


def attend_with_flex(
    query: Tensor, ranges: Ranges, context: KeysAndValues, own: Sequence[KeysAndValues]
) -> Tensor:
    count = query.shape[2]
    keys, values = (
        torch.cat(list(map(_padded, each)), 2) for each in zip(context, *own, strict=True)
    )
    mask = block_mask(ranges, context[0].shape[2], len(own), query.device)
    return _kernel()(_padded(query), keys, values, block_mask=mask, enable_gqa=True)[:, :, :count]


def block_mask(ranges: Ranges, context: int, sets: int, device: torch.device) -> BlockMask:
    """The context and each set of own keys are padded to whole blocks.

    torch's `create_block_mask` would first test every pair of a query and a key.
    """
    context += -context % _BLOCK
    bounds = ranges.bounds(context)
    bounds = torch.cat([bounds, bounds[:, -1:].expand(-1, -bounds.shape[1] % _BLOCK)], 1)
    own = torch.arange(context, context + bounds.shape[1], device="cpu")
    places = torch.cat([torch.arange(context, device="cpu"), *[own] * sets])
    starts, by_block = places[::_BLOCK], bounds.unflatten(1, (-1, _BLOCK))
    lowest, highest = by_block.amin(2, keepdim=True), by_block.amax(2, keepdim=True)
    is_touched = ((starts + _BLOCK > lowest[::2]) & (starts < highest[1::2])).any(0)
    is_full = (starts >= highest[0]) & (starts + _BLOCK <= lowest[1])
    tables = [*_listed(is_touched & ~is_full), *_listed(is_full)]
    places, bounds = places.int(), bounds.int()
    places, first, end, own_first, own_end, *tables = (
        each.to(device, non_blocking=True) for each in (places, *bounds, *tables)
    )

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_within(places[key], (first[query], end[query], own_first[query], own_end[query]))

    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=_BLOCK, mask_mod=sees)  # type: ignore[misc, arg-type]


@cache
def checked_flex(device: torch.device, heads: int, kv_heads: int, head_dim: int) -> RangeAttention:
    """Return `attend_with_flex` if its output and its gradient match those of the tiles."""

    def outcome(attend: RangeAttention, length: int) -> Tensor:
        seeded = torch.Generator("cpu").manual_seed(0)
        inputs = torch.randn(1, heads + 4 * kv_heads, length, head_dim, generator=seeded)
        inputs = inputs.to(device, torch.bfloat16).requires_grad_()
        query, *parts = inputs.split([heads, *[kv_heads] * 4], 1)
        columns = torch.arange(length)
        ranges = Ranges(columns - columns % 300, columns + 1)
        output = attend(query, ranges, (parts[0], parts[1]), [(parts[2], parts[3])])
        return torch.cat([output, *torch.autograd.grad(output.square().sum(), inputs)], 1).float()

    try:
        with torch.enable_grad():
            pairs = [
                (outcome(attend_with_flex, n), outcome(attend_in_tiles, n)) for n in (333, 700)
            ]
        if all((ours - theirs).norm() <= _TOLERANCE * theirs.norm() for ours, theirs in pairs):
            return attend_with_flex
        fault = "it differs from torch's standard attention"
    except Exception as error:  # A compiler may raise any error.
        fault = first_line(error)
    logging.getLogger(__name__).warning("training more slowly, without flex attention: %s", fault)
    return attend_in_tiles


@cache
def _kernel() -> Any:
    """Uncompiled, flex attention would hold all the scores."""
    return torch.compile(flex_attention, dynamic=True)


def _padded(heads: Tensor) -> Tensor:
    return F.pad(heads, (0, 0, 0, -heads.shape[2] % _BLOCK)).contiguous()


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks of keys each block of queries has, and their numbers."""
    numbers = chosen.argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1)[None, None].int(), numbers[None, None].int()
