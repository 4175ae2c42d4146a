"""Attention in which each query sees ranges of keys, in memory that is linear in the length.

Training needs this in three places: for conversations that lie end to end in one row, for the
successive draft steps (levels) of an EAGLE head, and for the blocks of tokens that a block head
drafts at once. A query sees two kinds of key:

- The context is the keys of the text. A query sees one range of them.
- Draft keys come in sets, such as one set for each level. A set has one key for each query. The
  queries form groups, such as blocks. In each set, a query sees the keys of its own group.

A key's place is a number that covers both kinds. A context key's place is its index. A draft key's
place is its index in its set, plus the context's length. The ranges stay on the CPU, so that
nothing here waits for a device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

KeysAndValues = tuple[Tensor, Tensor]  # Both tensors are [1, kv_heads, tokens, head_dim].
# A tile is a run of consecutive queries. If a tile sees more context keys than this, the backward
# pass recomputes its attention, so that its large mask need not be kept.
KEPT_KEYS = 1024


@dataclass(frozen=True)
class Ranges:
    """The keys that each query sees: one range of the context, and the draft keys of its group."""

    first: Tensor  # [queries] The first key of the context that each query sees.
    end: Tensor  # [queries] The end, exclusive, of each query's range of context keys.
    group: int = 1  # The number of consecutive queries that form a group.
    is_causal: bool = False  # If set, a query does not see the later draft keys of its group.

    def bounds(self, context: int) -> Tensor:
        """Return where each query's two ranges of keys start and end, as a tensor [4, queries].

        `context` is the number of context keys. The first two rows are the start and the end of the
        range in the context. The last two rows are the start and the end of the range of draft
        keys, which are numbered from `context` on.
        """
        queries = torch.arange(len(self.first), device="cpu")
        draft_first = queries - queries % self.group
        draft_end = queries + 1 if self.is_causal else draft_first + self.group
        return torch.stack([self.first, self.end, context + draft_first, context + draft_end])


# A `RangeAttention` takes the queries [1, heads, tokens, head_dim], their ranges, the context and
# the sets of draft keys. Its result has the shape of the queries.
RangeAttention = Callable[[Tensor, Ranges, KeysAndValues, Sequence[KeysAndValues]], Tensor]


def is_within(places: Tensor, bounds: Any) -> Tensor:
    """Return whether the keys at `places` lie in either of the ranges from `Ranges.bounds`."""
    first, end, draft_first, draft_end = bounds
    in_context_range = (places >= first) & (places < end)
    in_draft_range = (places >= draft_first) & (places < draft_end)
    return in_context_range | in_draft_range


@dataclass(frozen=True)
class TiledAttention:
    """The plain `RangeAttention`, which takes a tile of consecutive queries at a time.

    A tile is given only the keys that some query of it sees, so no mask covers the whole row.
    """

    tile_size: int  # The number of queries in a tile, before it is rounded to whole groups.
    # Whether to repeat each KV head once for every query head that shares it. Without that, torch's
    # attention on a GPU holds all the scores in memory when it is given a mask.
    repeats_kv_heads: bool = False

    def __call__(
        self, query: Tensor, ranges: Ranges, context: KeysAndValues, drafts: Sequence[KeysAndValues]
    ) -> Tensor:
        """Attend from `query` [1, heads, tokens, head_dim] to the keys that `ranges` allow."""
        # A tile holds whole groups of queries, so it needs only the draft keys at its own indices.
        group_size = ranges.group
        tile_size = max(1, self.tile_size // group_size) * group_size
        context_keys, context_values = context
        context_length = context_keys.shape[2]

        # `bounds` is [4, queries]. Its first two rows are the start and the end of each query's
        # range in the context. The last two rows are the start and the end of the query's range of
        # draft keys.
        bounds = ranges.bounds(context_length)
        host_bounds = bounds.split(tile_size, 1)
        device_bounds = bounds.to(query.device, non_blocking=True).split(tile_size, 1)
        draft_tiles = [
            (keys.split(tile_size, 2), values.split(tile_size, 2)) for keys, values in drafts
        ]

        outputs = []
        for tile, tile_query in enumerate(query.split(tile_size, 2)):
            context_starts, context_ends = host_bounds[tile][:2]
            first = int(context_starts.min())
            end = int(context_ends.max())
            parts = [(context_keys[:, :, first:end], context_values[:, :, first:end])]
            first_places = [first]
            for key_tiles, value_tiles in draft_tiles:
                parts.append((key_tiles[tile], value_tiles[tile]))
                first_places.append(context_length + tile * tile_size)

            # To save memory, a tile that sees many keys is computed again in the backward pass.
            is_long = end - first > KEPT_KEYS
            attend = self._recomputed_tile if is_long and torch.is_grad_enabled() else self._tile
            outputs.append(attend(tile_query, device_bounds[tile], parts, first_places))
        return torch.cat(outputs, 2)

    def _tile(
        self, query: Tensor, bounds: Tensor, parts: list[KeysAndValues], first_places: list[int]
    ) -> Tensor:
        """Compute the attention output of one tile of queries over the keys in `parts`.

        `bounds` [4, queries] holds the start and the end of each query's two ranges of places: one
        in the context, and one among the draft keys. `first_places[i]` is the place of the first
        key in `parts[i]`.
        """
        places = [
            torch.arange(first, first + keys.shape[2], device=query.device)
            for first, (keys, _) in zip(first_places, parts, strict=True)
        ]
        visible = is_within(torch.cat(places), bounds[..., None])

        keys = torch.cat([part_keys for part_keys, _ in parts], 2)
        values = torch.cat([part_values for _, part_values in parts], 2)
        if self.repeats_kv_heads:
            group_size = query.shape[1] // keys.shape[1]
            keys = keys.repeat_interleave(group_size, 1)
            values = values.repeat_interleave(group_size, 1)
        return F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)

    def _recomputed_tile(
        self, query: Tensor, bounds: Tensor, parts: list[KeysAndValues], first_places: list[int]
    ) -> Tensor:
        """Do what `_tile` does, but keep only its inputs for the backward pass."""
        return checkpoint(
            self._tile,
            query,
            bounds,
            parts,
            first_places,
            use_reentrant=False,
            preserve_rng_state=False,
        )


# This default gives correct results on any device, but its tile size is chosen for a CPU.
# `Hardware.tiled_attention` has a tile size for the device in use.
attend_in_tiles = TiledAttention(tile_size=128)
