"""A paged key-value cache. A forward pass writes scratch slots, and a commit keeps some."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from eagle.core.pages import PageStore
from eagle.core.tree_mask import TreeMask
from eagle.nn.architecture import Architecture
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache

Attention = Callable[["KVCache", TreeMask], "CachedAttention"]


class KVCache(SlotCache):
    def __init__(
        self, shape: Architecture, rows: int, store: PageStore, like: Tensor, attention: Attention
    ) -> None:
        super().__init__(store, rows, like.device)
        self.windows, self.group = shape.windows, shape.heads // shape.kv_heads
        self._attention = attention
        store.tensor("all", 2 * shape.layers, like.new_empty(0, shape.kv_heads, 0, shape.head_dim))

    @property
    def tensor(self) -> Tensor:
        """[pages, 2 * layers, kv_heads, PAGE, head_dim] A layer has its keys, then its values."""
        return self.store.tensors["all"]

    def attention(self, mask: TreeMask) -> "CachedAttention":
        return self._attention(self, mask)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        return ((columns, self.attention(mask)) for columns, mask in self.chunks(counts))


class CachedAttention:
    """The `Attend` of one forward pass over a cache."""

    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        self.layout = CacheLayout(cache, mask)
        self.tensor = cache.tensor  # The layout may have made the store grow.
        self.windows, self._group = cache.windows, cache.group
        self._grows = cache.fixed_rows is None

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.write(layer, key, value)
        keys, values = (self.layout.read(self.tensor, 2 * layer + part) for part in (0, 1))
        return self.attend(layer, query, keys, values)

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.layout.write(self.tensor, 2 * layer, key)
        self.layout.write(self.tensor, 2 * layer + 1, value)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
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
            each: self.layout.additive_mask(each, self.tensor.dtype) for each in set(self.windows)
        }
        return {window: mask.repeat(1, 1, self._group, 1) for window, mask in masks.items()}
