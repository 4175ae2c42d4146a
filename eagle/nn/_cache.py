"""A preallocated key-value cache: write tentatively, then commit what was accepted."""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor

from eagle.core._block import Block
from eagle.nn._architecture import Architecture
from eagle.nn._slots import Layout, SlotCache


class KVCache(SlotCache):
    def __init__(self, shape: Architecture, rows: int, capacity: int, like: Tensor) -> None:
        super().__init__(rows, like.device)
        self.windows = shape.windows
        # Zeros, because a masked slot is still multiplied, and must not hold a NaN.
        self.store = like.new_zeros(shape.layers, 2, rows, shape.kv_heads, capacity, shape.head_dim)

    def stores(self) -> list[Tensor]:
        return [self.store]

    def attention(self, block: Block) -> "CachedAttention":
        return CachedAttention(self, block)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        return ((columns, self.attention(block)) for columns, block in self.chunks(counts))


class CachedAttention:
    """One forward's `Attend`."""

    def __init__(self, cache: KVCache, block: Block) -> None:
        layout = Layout(cache, block)
        _, _, _, kv_heads, _, head_dim = cache.store.shape
        self.store, self.positions, self.slots = cache.store, layout.positions, layout.slots
        self._destination = self.slots[:, None, :, None].expand(-1, kv_heads, -1, head_dim)
        self._in_use = cache.store[:, :, : len(self.slots), :, : layout.span]
        masks = {window: layout.mask(window, self.store.dtype) for window in set(cache.windows)}
        self.masks = [masks[window] for window in cache.windows]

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
