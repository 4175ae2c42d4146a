"""A paged key-value cache, and the plain definition of attention over it.

A forward pass writes its tokens' keys and values to scratch slots, which follow each row's
committed text. Each token attends to that text, and to the scratch slots that the tree's mask
shows it. A later commit keeps the slots of the accepted path.

A *plane* holds one layer's keys, or one layer's values. Layers with the same `kv_heads` and
`head_dim` keep their planes in one tensor, and that pair of sizes is the tensor's name. The *span*
is the number of slots that attention covers in each row, counting committed and scratch slots.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.pages import PAGE, PageStore
from eagle.core.target_cache import Spans
from eagle.core.tensors import to_device
from eagle.core.tree_mask import TreeMask
from eagle.errors import require
from eagle.nn.architecture import Architecture
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache

# An `Attention` is a factory for the attention object of one forward pass. It is the class
# `CachedAttention`, or a back end's subclass that uses a faster kernel.
Attention = Callable[["KVCache", TreeMask], "CachedAttention"]
_TensorName = tuple[int, int]  # Each tensor of a page store is keyed by (kv_heads, head_dim).


class AttentionShape(NamedTuple):
    """What a cache must know about one attention layer."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # The length of the layer's sliding window, if it has one.
    # A sink is a learned score that enters an attention head's softmax, but adds no value to the
    # output. gpt-oss has sinks.
    sinks: Tensor | None = None  # [heads]
    # The index of the earlier layer whose keys and values this layer reuses, as in Gemma 4.
    reads: int | None = None


class AttentionLayers:
    """Where each attention layer's keys and values lie in a page store.

    Layers with the same `kv_heads` and `head_dim` share one tensor of the store. A plane is an
    index along that tensor's second axis. Each layer has a plane for its keys, and the next plane
    for its values.
    """

    def __init__(self, shapes: Sequence[AttentionShape]) -> None:
        self.shapes = shapes
        self.planes: dict[_TensorName, int] = {}  # The number of planes in each tensor.
        # For each layer, this holds the name of its tensor and the index of its keys' plane.
        self.places: list[tuple[_TensorName, int]] = []
        for shape in shapes:
            name = (shape.kv_heads, shape.head_dim)
            next_plane = self.planes.setdefault(name, 0)
            reused_layer = shape.reads  # A layer may reuse an earlier layer's keys and values.
            if reused_layer is None:
                self.places.append((name, next_plane))
                self.planes[name] = next_plane + 2
            else:
                self.places.append(self.places[reused_layer])

    @property
    def numbers_per_token(self) -> int:
        """How many numbers all the layers together cache for one token."""
        # Keys and values are separate planes, so `num_planes` counts both.
        return sum(
            kv_heads * head_dim * num_planes
            for (kv_heads, head_dim), num_planes in self.planes.items()
        )

    @staticmethod
    def of(shape: Architecture) -> "AttentionLayers":
        """Return the attention layers of a Llama-style decoder."""
        return AttentionLayers(
            [AttentionShape(shape.kv_heads, shape.head_dim, window) for window in shape.windows]
        )


class KVCache(SlotCache):
    """The keys and values of a batch's rows, in all of a model's attention layers."""

    def __init__(
        self,
        shape: Architecture | AttentionLayers,
        rows: int,
        store: PageStore,
        like: Tensor,
        attention: Attention,
        *,
        shifts_positions: bool = False,
    ) -> None:
        """Start with `rows` empty rows. The cache takes its device and its type from `like`.

        That type may be narrower than the one in which the model computes. `shifts_positions` is
        for a model in which an image takes fewer positions than slots. See `position_shifts`.
        """
        super().__init__(store, rows, like.device)
        self._shifts = (
            torch.zeros(rows, dtype=torch.long, device=like.device) if shifts_positions else None
        )
        self.layers = AttentionLayers.of(shape) if isinstance(shape, Architecture) else shape
        self._attention = attention
        # Asking the store for a tensor creates it there, if no other cache has done so yet.
        for name, num_planes in self.layers.planes.items():
            kv_heads, head_dim = name
            store.tensor(name, num_planes, like.new_empty(0, kv_heads, 0, head_dim))

    @property
    def tensors(self) -> list[Tensor]:
        """The store's tensors, each of which is [pages, planes, kv_heads, PAGE, head_dim]."""
        tensor_names = self.layers.planes.keys()
        return [self.store.tensors[name] for name in tensor_names]

    @property
    def per_row_tensors(self) -> tuple[Tensor, ...]:
        """The tensors [rows] of each row's length and, if the model has them, `position_shifts`."""
        if self.fixed_rows or self._shifts is None:
            return super().per_row_tensors
        return self.lengths, self._shifts

    @property
    def position_shifts(self) -> Tensor | None:
        """[rows] What each row's images add to the rotary position of every later token.

        The slots, and so the masks, are not shifted. This is None for a model that never shifts.
        """
        return None if self._shifts is None else self.per_row_tensors[1]

    def set_position_shift(self, shift: int) -> None:
        """Set the `position_shifts` of a cache that has one row."""
        if self._shifts is not None:
            self._shifts = torch.full_like(self._shifts, shift)

    def mark_branch(self) -> None:
        """Note that later prompts are likely to share each row's text up to its present end.

        This cache can be reused up to any length, so only a recurrent model's has anything to do.
        """

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        if self._shifts is not None:
            self._shifts = self._shifts[to_device(list(rows), self.device).long()]

    def join(self, other: Self) -> None:
        super().join(other)
        if self._shifts is not None and other._shifts is not None:
            self._shifts = torch.cat([self._shifts, other._shifts])

    def fork(self, spans: Spans | None) -> Self:
        """Return a cache of the same texts, whose scratch slots are its own. Never commit to it.

        With `spans`, each row keeps only the pages that those ranges of positions touch, and its
        last, partly filled page. The keys were rotated at their true positions, so the tokens that
        are left out become `position_shifts`.
        """
        fork = copy.copy(self)
        fork.keep_rows(range(len(self.pages)))  # This gives the copy lists and tensors of its own.
        kept_lengths = []
        for row, length in enumerate(self.host_lengths):
            num_full_pages, remainder = divmod(length, PAGE)
            pages = self.pages[row][:num_full_pages]
            if spans is not None:
                pages = [page for index, page in enumerate(pages) if _touch(spans[row], index)]
            kept_lengths.append(len(pages) * PAGE + remainder)
            if remainder:
                pages.append(self.copy_of(self.pages[row][num_full_pages], remainder))
            fork.pages[row] = pages

        fork._set_lengths(kept_lengths)
        if spans is not None:
            left_out = self.lengths - fork.lengths
            fork._shifts = left_out if self._shifts is None else left_out + self._shifts
        return fork

    def keys(self, layer: int) -> Tensor:
        """Return a copy of a layer's keys [rows, kv_heads, longest, head_dim], padded with 0."""
        num_layers = len(self.layers.places)
        require(
            layer in range(num_layers), f"the target's attention layers are 0 to {num_layers - 1}"
        )
        layout = CacheLayout(self, TreeMask.empty(len(self.pages), self.device))
        keys = layout.read(*self.place_of(layer))
        is_padding = torch.arange(layout.span, device=self.device) >= self.lengths[:, None]
        return keys.masked_fill(is_padding[:, None, :, None], 0)

    def place_of(self, layer: int) -> tuple[Tensor, int]:
        """Return a layer's tensor, and the plane of its keys. Its values are in the next plane."""
        name, plane = self.layers.places[layer]
        return self.store.tensors[name], plane

    def attention(self, mask: TreeMask) -> "CachedAttention":
        """Return the attention for one forward pass over this cache, under `mask`."""
        return self._attention(self, mask)

    def extend(self, counts: Sequence[int]) -> Iterator[tuple[slice, "CachedAttention"]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        Each item is a slice of the text's token axis, and the attention for that chunk. Asking for
        the next item commits the chunk, so the caller must run its model on the chunk first.
        """
        return ((chunk, self.attention(mask)) for chunk, mask in self.chunks(counts))


class CachedAttention:
    """Attention over a cache and a tree, for all the layers of one forward pass.

    This is the plain definition, in torch. A back end subclasses it to bring a faster kernel.
    """

    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        self.cache = cache
        self.layout = CacheLayout(cache, mask)
        self._has_fixed_shapes = cache.fixed_rows is not None
        # Masks are cached by the layer's window and its number of query heads per key head.
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    @property
    def positions(self) -> Tensor:
        """The rotary positions [rows, tokens] of the forward pass's tokens."""
        shifts = self.cache.position_shifts
        if shifts is None:
            return self.layout.positions
        return self.layout.positions + shifts[:, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Cache a layer's new keys and values, and return its attention's output.

        The arguments and the result are [rows, heads or kv_heads, tokens, head_dim].
        """
        self.write(layer, key, value)
        keys, values = self.read(layer)
        return self.attend(layer, query, keys.to(query.dtype), values.to(query.dtype))

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Put a layer's new keys and values [rows, kv_heads, tokens, head_dim] in scratch slots."""
        tensor, key_plane = self.cache.place_of(layer)
        value_plane = key_plane + 1
        self.layout.write(tensor, key_plane, key.to(tensor.dtype))
        self.layout.write(tensor, value_plane, value.to(tensor.dtype))

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values [rows, kv_heads, span, head_dim], old and new."""
        tensor, key_plane = self.cache.place_of(layer)
        value_plane = key_plane + 1
        return self.layout.read(tensor, key_plane), self.layout.read(tensor, value_plane)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend from `query` [rows, heads, tokens, head_dim] to the cached `keys` and `values`."""
        shape = self.cache.layers.shapes[layer]
        group_size = query.shape[1] // keys.shape[1]

        # The query heads that share a key head are passed as extra tokens of one head. Otherwise,
        # a GPU's masked kernels would copy the keys for each of those query heads.
        grouped_query = query.unflatten(1, (-1, group_size)).flatten(2, 3)
        mask = self._grouped_mask(shape.window, group_size, keys.dtype)

        if shape.sinks is not None:
            # A sink is one more key and value, both zero, whose score the mask supplies.
            keys = F.pad(keys, (0, 0, 0, 1))
            values = F.pad(values, (0, 0, 0, 1))
            mask = _with_sink_scores(mask, shape.sinks, group_size)

        # cuDNN is slow to plan each new shape, so it is allowed only if the shapes are fixed.
        with nullcontext() if self._has_fixed_shapes else without_cudnn():
            output = F.scaled_dot_product_attention(grouped_query, keys, values, mask)
        return output.unflatten(2, (group_size, -1)).flatten(1, 2)

    def _grouped_mask(self, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the additive mask [rows, 1, group_size x tokens, span] of the grouped queries."""
        key = (window, group_size)
        if key not in self._masks:
            mask = self.layout.additive_mask(window, dtype)
            self._masks[key] = mask.repeat(1, 1, group_size, 1)
        return self._masks[key]


class BidirectionalAttention(CachedAttention):
    """Attention in which, in some layers, the tokens of the pass also see the later ones."""

    def __init__(self, cache: KVCache, mask: TreeMask, layers: Collection[int]) -> None:
        """`layers` are the bidirectional layers. The others attend under the causal `mask`."""
        super().__init__(cache, mask)
        self._layers = layers
        full_mask = TreeMask(mask.depths, torch.ones_like(mask.visible))
        self._in_both_directions = CachedAttention(cache, full_mask)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer in self._layers:
            return self._in_both_directions.attend(layer, query, keys, values)
        return super().attend(layer, query, keys, values)


def _touch(spans: Sequence[range], page_index: int) -> bool:
    """Say whether any of `spans` holds a position that lies in a row's page number `page_index`."""
    page_start = page_index * PAGE
    return any(span.start < page_start + PAGE and span.stop > page_start for span in spans if span)


def _with_sink_scores(mask: Tensor, sinks: Tensor, group_size: int) -> Tensor:
    """Append a column to the result of `_grouped_mask`, with each query head's sink score.

    The result is [rows, kv_heads, group_size x tokens, span + 1].
    """
    rows, _, grouped_tokens, _ = mask.shape
    tokens = grouped_tokens // group_size
    by_group = sinks.to(mask.dtype).view(1, -1, group_size, 1)
    kv_heads = by_group.shape[1]
    column = by_group.expand(rows, -1, -1, tokens).flatten(2)[..., None]
    return torch.cat([mask.expand(-1, kv_heads, -1, -1), column], 3)
