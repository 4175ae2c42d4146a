"""A preallocated key-value cache: write tentatively, then commit what was accepted."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core._block import Block
from eagle.nn._architecture import Architecture

CHUNK = 512  # tokens per forward over a long text; bounds the mask and the activations


class KVCache:
    """Each row is a committed prefix, then scratch slots that the next forward overwrites."""

    def __init__(self, shape: Architecture, rows: int, capacity: int, like: Tensor) -> None:
        self.windows = shape.windows
        # Zeros, because a masked slot is still multiplied, and must not hold a NaN.
        self.store = like.new_zeros(shape.layers, 2, rows, shape.kv_heads, capacity, shape.head_dim)
        self._set_lengths([0] * rows)

    def attention(self, block: Block) -> "CachedAttention":
        return CachedAttention(self, block)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        The caller runs the model on the yielded columns; the chunk is committed afterwards.
        """
        for start in range(0, max(counts), CHUNK):
            width = min(CHUNK, max(counts) - start)
            block = Block.causal(len(counts), width, self.store.device)
            yield slice(start, start + width), self.attention(block)
            self._grow([min(max(count - start, 0), width) for count in counts])

    def commit(self, path: Tensor, counts: Sequence[int]) -> None:
        """Make the first `counts[row]` scratch slots of `path` [rows, n] part of the prefix."""
        if max(counts) > 1:  # a path starts at scratch slot 0, which is already in its place
            path = path[:, : max(counts)]
            rows = torch.arange(len(counts), device=path.device)[:, None]
            ends = self.lengths[:, None]
            places = ends + torch.arange(path.shape[1], device=path.device)
            self.store[:, :, rows, :, places] = self.store[:, :, rows, :, ends + path]
        self._grow(counts)

    def keep_rows(self, rows: Sequence[int]) -> None:
        for place, row in enumerate(rows):  # ascending, so in place: no second cache is allocated
            if place != row:
                length = self.host_lengths[row]
                self.store[:, :, place, :, :length] = self.store[:, :, row, :, :length]
        self._set_lengths([self.host_lengths[row] for row in rows])

    def _grow(self, counts: Sequence[int]) -> None:
        self._set_lengths([old + new for old, new in zip(self.host_lengths, counts, strict=True)])

    def _set_lengths(self, lengths: list[int]) -> None:
        self.host_lengths = lengths  # kept on both sides, so that a forward reads nothing back
        self.lengths = torch.tensor(lengths, device=self.store.device)


class CachedAttention:
    """One forward's `Attend`: the slots and masks are worked out once, for all layers."""

    def __init__(self, cache: KVCache, block: Block) -> None:
        rows, tokens, slots = block.visible.shape
        _, _, _, kv_heads, _, head_dim = cache.store.shape
        ends = cache.lengths[:, None]
        span = torch.arange(max(cache.host_lengths) + slots, device=ends.device)
        self.positions = ends + block.depths[:, -tokens:]  # [rows, tokens]

        self.store = cache.store
        self.slots = ends + span[slots - tokens : slots]  # [rows, tokens] the block's places
        self._destination = self.slots[:, None, :, None].expand(-1, kv_heads, -1, head_dim)
        self._in_use = cache.store[:, :, :rows, :, : len(span)]

        scratch = ends + span[:slots]  # [rows, slots]
        visible = (span < ends)[:, None].repeat(1, tokens, 1)  # [rows, tokens, span]
        visible.scatter_(2, scratch[:, None].expand(-1, tokens, -1), block.visible)
        masks = {}
        for window in set(cache.windows):
            seen = visible
            if window is not None:  # it counts positions, and a node's slot is not its position
                key_positions = span.repeat(rows, 1).scatter_(1, scratch, ends + block.depths)
                seen = visible & (self.positions[:, :, None] - key_positions[:, None] < window)
            masks[window] = torch.where(seen, 0.0, -torch.inf).to(self.store.dtype)[:, None]
        self.masks = [masks[window] for window in cache.windows]  # each [rows, 1, tokens, span]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._in_use[layer].unbind()
        keys.scatter_(2, self._destination, key)
        values.scatter_(2, self._destination, value)
        return self.read(layer, query)

    def read(self, layer: int, query: Tensor) -> Tensor:
        """Attend, once the block's keys and values are in their slots."""
        keys, values = self._in_use[layer].unbind()
        return F.scaled_dot_product_attention(
            query, keys, values, self.masks[layer], enable_gqa=True
        )
