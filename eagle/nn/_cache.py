"""A preallocated key-value cache: write tentatively, then commit what was accepted."""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor

from eagle.core._block import Block
from eagle.nn._architecture import Architecture
from eagle.nn._slots import Layout, SlotCache


class KVCache(SlotCache):
    def __init__(self, shape: Architecture, rows: int, capacity: int, like: Tensor) -> None:
        super().__init__(rows, capacity, like.device)
        self.windows = shape.windows
        self.reserve("all", like.new_empty(shape.layers, 2, 0, shape.kv_heads, 0, shape.head_dim))

    @property
    def store(self) -> Tensor:
        """[layers, 2, rows or more, kv_heads, capacity, head_dim]"""
        return self.stores["all"]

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
        self._windows = cache.windows
        self.masks = {each: layout.mask(each, self.store.dtype) for each in set(cache.windows)}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._in_use[layer].unbind()
        keys.scatter_(2, self._destination, key)
        values.scatter_(2, self._destination, value)
        mask = self.masks[self._windows[layer]]
        return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
