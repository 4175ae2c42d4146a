"""A preallocated key-value cache. A forward pass writes scratch slots, and a commit keeps some."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from eagle.core.tree_mask import TreeMask
from eagle.nn.architecture import Architecture
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache

Attention = Callable[["KVCache", TreeMask], "CachedAttention"]


class KVCache(SlotCache):
    def __init__(
        self, shape: Architecture, rows: int, capacity: int, like: Tensor, attention: Attention
    ) -> None:
        super().__init__(rows, capacity, like.device)
        self.windows, self.group = shape.windows, shape.heads // shape.kv_heads
        self._attention = attention
        self.reserve("all", like.new_empty(shape.layers, 2, 0, shape.kv_heads, 0, shape.head_dim))

    @property
    def store(self) -> Tensor:
        """[layers, 2, rows or more, kv_heads, capacity, head_dim]"""
        return self.stores["all"]

    def attention(self, mask: TreeMask) -> "CachedAttention":
        return self._attention(self, mask)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        return ((columns, self.attention(mask)) for columns, mask in self.chunks(counts))


class CachedAttention:
    """The `Attend` of one forward pass over a cache."""

    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        self.layout, self.store = CacheLayout(cache, mask), cache.store
        self.windows, self._group = cache.windows, cache.group
        self._grows = cache.span is None

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.read(layer, query, *self.write(layer, key, value))

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Fill the scratch slots, and return the keys and values of all the slots in use."""
        keys, values = self.store[layer, :, : len(key), :, : self.layout.span].unbind()
        places = self.layout.slots[:, None, :, None].expand_as(key)
        return keys.scatter_(2, places, key), values.scatter_(2, places, value)

    def read(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # The query heads that share a key head are passed as extra tokens. Otherwise, a GPU's
        # masked kernels would copy the keys for each of those heads.
        folded = query.unflatten(1, (-1, self._group)).flatten(2, 3)
        mask = self._masks[self.windows[layer]]
        with without_cudnn() if self._grows else nullcontext():
            mixed = F.scaled_dot_product_attention(folded, keys, values, mask)
        return mixed.unflatten(2, (self._group, -1)).flatten(1, 2)

    @cached_property
    def _masks(self) -> dict[int | None, Tensor]:
        masks = {
            each: self.layout.additive_mask(each, self.store.dtype) for each in set(self.windows)
        }
        return {window: mask.repeat(1, 1, self._group, 1) for window, mask in masks.items()}
