"""The layout of a cache: which slot holds each token, and which slots each token attends to."""

import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from eagle.core.static_shapes import CacheStorage
from eagle.core.tensors import to_device, zeros_in_huge_pages
from eagle.core.tree_mask import TreeMask

CHUNK = 512  # A long text runs this many tokens at a time, which limits the memory.


class SlotCache:
    """Each row is a committed prefix, then scratch slots that the next forward overwrites."""

    lengths: Tensor  # [rows] The length of each prefix.

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self._device, self._rows, self._capacity = device, rows, capacity
        self.span: int | None = None  # Under a CUDA graph, attention covers this many slots.
        # The keys and values, each as [..., ..., rows or more, heads, capacity, head_dim].
        self.stores: dict[Hashable, Tensor] = {}
        self._set_lengths([0] * rows)

    def reserve(self, name: Hashable, like: Tensor) -> Tensor:
        """Return the store `name`, after creating or enlarging it to hold every row."""
        old, rows = self.stores.get(name), max(self._rows, len(self.host_lengths))
        if old is not None and old.shape[2] >= rows and old.shape[4] >= self._capacity:
            return old
        # It starts as zeros, because a masked slot is still multiplied and must not hold NaN.
        if old is not None:
            rows, self._capacity = max(rows, old.shape[2]), max(self._capacity, old.shape[4])
        size = *like.shape[:2], rows, like.shape[3], self._capacity, like.shape[5]
        new = self.stores[name] = _zeros(like, size)
        if old is not None:
            new[:, :, : old.shape[2], :, : old.shape[4]] = old
        return new

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        The caller runs the model on the yielded columns; the chunk is committed afterwards.
        """
        for start in range(0, max(counts), CHUNK):
            width = min(CHUNK, max(counts) - start)
            yield slice(start, start + width), TreeMask.causal(len(counts), width, self._device)
            self.commit(None, [min(max(count - start, 0), width) for count in counts])

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Make the first `counts[row]` scratch slots of `path` [rows, n] part of the prefix."""
        if path is not None:
            path, ends = path[:, : max(counts)], self.lengths[:, None]
            rows = torch.arange(len(counts), device=path.device)[:, None]
            indices = rows, ends + torch.arange(path.shape[1], device=path.device), ends + path
            for store in self.stores.values():
                row, place, slot = (each.to(store.device) for each in indices)
                store[:, :, row, :, place] = store[:, :, row, :, slot]
        self._set_lengths([old + new for old, new in zip(self.host_lengths, counts, strict=True)])

    def keep_rows(self, rows: Sequence[int]) -> None:
        # Moving such rows in place could overwrite one before it is read, so they are copied.
        if any(row < place for place, row in enumerate(rows)):
            for store in self.stores.values():
                store[:, :, : len(rows)] = store[:, :, list(rows)]
            self._set_lengths([self.host_lengths[row] for row in rows])
            return
        for place, row in enumerate(rows):  # Rows move in place, so no second cache is allocated.
            length = self.host_lengths[row]
            for store in self.stores.values() if place != row else ():
                store[:, :, place, :, :length] = store[:, :, row, :, :length]
                store[:, :, place, :, length:] = 0
        self._set_lengths([self.host_lengths[row] for row in rows])

    def join(self, other: Self, capacity: int = 0) -> None:
        rows, span = len(self.host_lengths), max(other.host_lengths)
        self._capacity = max(self._capacity, other._capacity, capacity)
        self._set_lengths(self.host_lengths + other.host_lengths)
        added = len(other.host_lengths)
        self._clear(slice(rows, rows + added))
        self._write(rows, {n: each[:, :, :added, :, :span] for n, each in other.stores.items()})

    def save(self, row: int) -> dict[Hashable, Tensor]:
        length = self.host_lengths[row]
        return {n: each[:, :, row, None, :, :length].clone() for n, each in self.stores.items()}

    def restore(self, row: int, saved: Mapping[Hashable, Tensor], length: int) -> None:
        self._write(row, {name: each[:, :, :, :, :length] for name, each in saved.items()})
        self._set_lengths([*self.host_lengths[:row], length, *self.host_lengths[row + 1 :]])

    def attach(self, storage: CacheStorage, rows: int, capacity: int) -> None:
        self._rows, self._capacity = max(self._rows, rows), max(self._capacity, capacity)
        if storage.user() is not self:
            if other := storage.user():  # Another engine's batch is running, so it gets a copy.
                other.stores = {name: each.clone() for name, each in storage.stores.items()}
            count, span = len(self.host_lengths), max(self.host_lengths)
            own = {name: each[:, :, :count, :, :span] for name, each in self.stores.items()}
            self.stores, storage.user = storage.stores, weakref.ref(self)
            self._clear(slice(None))
            self._write(0, own)
        stores = [self.reserve(name, each) for name, each in self.stores.items()]
        addresses: list[Hashable] = [(each.data_ptr(), each.shape) for each in stores]
        storage.version += addresses != storage.addresses
        storage.addresses = addresses

    @contextmanager
    def fixed(self, lengths: Tensor, span: int) -> Iterator[None]:
        own, self.lengths, self.span = self.lengths, lengths, span
        try:
            yield
        finally:
            self.lengths, self.span = own, None

    def _clear(self, rows: slice) -> None:
        """Erase an earlier request. If it overflowed, even its masked slots would spread NaN."""
        for store in self.stores.values():
            store[:, :, rows] = 0

    def _write(self, row: int, parts: Mapping[Hashable, Tensor]) -> None:
        for name, part in parts.items():
            self.reserve(name, part)[:, :, row : row + part.shape[2], :, : part.shape[4]] = part

    def _set_lengths(self, lengths: list[int]) -> None:
        self.host_lengths = lengths  # With this copy, a forward pass reads nothing from the device.
        self.lengths = to_device(lengths, self._device)


def _zeros(like: Tensor, size: tuple[int, ...]) -> Tensor:
    if not like.is_cpu or 0 in size:
        return like.new_zeros(size)
    return zeros_in_huge_pages(math.prod(size) * like.itemsize).view(like.dtype).view(size)


class CacheLayout:
    """One forward's positions, slots and masks. They are computed once for all the layers."""

    def __init__(self, cache: SlotCache, mask: TreeMask) -> None:
        self.lengths, self.mask = cache.lengths, mask
        self.span = cache.span or max(cache.host_lengths) + mask.depths.shape[1]  # Slots in use.

    @cached_property
    def scratch(self) -> Tensor:
        """The scratch slots in use: [rows, slots]."""
        count = self.mask.depths.shape[1]
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    @cached_property
    def slots(self) -> Tensor:
        """The slots that this forward writes: [rows, tokens]."""
        return self.scratch[:, -self.mask.visible.shape[1] :]

    @cached_property
    def positions(self) -> Tensor:
        return self.mask.positions(self.lengths)

    @cached_property
    def key_positions(self) -> Tensor:
        return self.mask.key_positions(self.lengths, self.span)

    def additive_mask(
        self, window: int | None, dtype: torch.dtype, hidden: float = -torch.inf
    ) -> Tensor:
        """Return [rows, 1, tokens, span], with 0 for a visible slot and `hidden` for the others."""
        seen = self.mask.dense(self.lengths, self.span, window)
        return torch.full_like(seen, hidden, dtype=dtype).masked_fill_(seen, 0.0)[:, None]

    def check_fits(self, capacity: int) -> None:
        """Call this before a compiled kernel, which checks no bounds itself."""
        if self.span > capacity:
            raise IndexError(f"{self.span} slots are in use, but the cache has {capacity}")
