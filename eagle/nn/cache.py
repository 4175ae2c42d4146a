"""A paged key-value cache. A forward pass writes scratch slots, and a commit keeps some."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.pages import PageStore
from eagle.core.tree_mask import TreeMask
from eagle.nn.architecture import Architecture
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache

Attention = Callable[["KVCache", TreeMask], "CachedAttention"]


class AttentionShape(NamedTuple):
    kv_heads: int
    head_dim: int
    window: int | None = None
    sinks: Tensor | None = None  # [heads] A score that takes weight from the keys, as in gpt-oss.
    reads: int | None = None  # It has the keys and values of this earlier layer, as in Gemma 4.


class AttentionLayers:
    """Layers of one size share a tensor of the store. Each has a plane of keys, then of values."""

    def __init__(self, shapes: Sequence[AttentionShape]) -> None:
        self.shapes = shapes
        self.planes: dict[tuple[int, int], int] = {}  # By the size, which names the tensor.
        self.places: list[tuple[tuple[int, int], int]] = []  # Each layer's tensor and first plane.
        for kv_heads, head_dim, _, _, reads in shapes:
            name, first = (kv_heads, head_dim), self.planes.get((kv_heads, head_dim), 0)
            self.places.append((name, first) if reads is None else self.places[reads])
            self.planes[name] = first + (2 if reads is None else 0)

    @property
    def numbers_per_token(self) -> int:
        return sum(heads * size * planes for (heads, size), planes in self.planes.items())

    @staticmethod
    def of(shape: Architecture) -> "AttentionLayers":
        sizes = shape.kv_heads, shape.head_dim
        return AttentionLayers([AttentionShape(*sizes, window) for window in shape.windows])


class KVCache(SlotCache):
    def __init__(
        self,
        shape: Architecture | AttentionLayers,
        rows: int,
        store: PageStore,
        like: Tensor,
        attention: Attention,
    ) -> None:
        super().__init__(store, rows, like.device)
        self.layers = AttentionLayers.of(shape) if isinstance(shape, Architecture) else shape
        self._attention = attention
        for (heads, width), planes in self.layers.planes.items():
            store.tensor((heads, width), planes, like.new_empty(0, heads, 0, width))

    @property
    def tensors(self) -> list[Tensor]:
        """Each is [pages, planes, kv_heads, PAGE, head_dim]."""
        return [self.store.tensors[name] for name in self.layers.planes]

    def place_of(self, layer: int) -> tuple[Tensor, int]:
        """Return a layer's tensor, and the plane of its keys. Its values are in the next plane."""
        name, plane = self.layers.places[layer]
        return self.store.tensors[name], plane

    def attention(self, mask: TreeMask) -> "CachedAttention":
        return self._attention(self, mask)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        return ((columns, self.attention(mask)) for columns, mask in self.chunks(counts))


class CachedAttention:
    """The `Attend` of one forward pass over a cache."""

    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        self.cache, self.layout = cache, CacheLayout(cache, mask)
        self._grows = cache.fixed_rows is None
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.write(layer, key, value)
        return self.attend(layer, query, *self.read(layer))

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        tensor, plane = self.cache.place_of(layer)
        self.layout.write(tensor, plane, key)
        self.layout.write(tensor, plane + 1, value)

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        tensor, plane = self.cache.place_of(layer)
        return self.layout.read(tensor, plane), self.layout.read(tensor, plane + 1)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # The query heads that share a key head are passed as extra tokens. Otherwise, a GPU's
        # masked kernels would copy the keys for each of those heads.
        shape, group = self.cache.layers.shapes[layer], query.shape[1] // keys.shape[1]
        folded = query.unflatten(1, (-1, group)).flatten(2, 3)
        if (kind := (shape.window, group)) not in self._masks:
            mask = self.layout.additive_mask(shape.window, keys.dtype)
            self._masks[kind] = mask.repeat(1, 1, group, 1)
        mask = self._masks[kind]
        if shape.sinks is not None:  # A sink is one more key, whose score is set by the mask.
            keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            sinks = shape.sinks.to(mask.dtype).view(1, -1, group, 1)
            sinks = sinks.expand(len(mask), -1, -1, query.shape[2]).flatten(2)[..., None]
            mask = torch.cat([mask.expand(-1, keys.shape[1], -1, -1), sinks], 3)
        with without_cudnn() if self._grows else nullcontext():
            mixed = F.scaled_dot_product_attention(folded, keys, values, mask)
        return mixed.unflatten(2, (group, -1)).flatten(1, 2)
