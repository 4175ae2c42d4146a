"""The memory of a KV cache, in pages of 32 tokens, as in vLLM's PagedAttention.

A `PageStore` owns the tensors, and hands out `Page`s. A `PageTable` is one batch's view of the
store: each of its rows is a list of pages. Rows can therefore join a batch, leave it, or share a
prefix without copying any keys or values.

A row consists of its committed text, followed by scratch slots. A forward pass writes a tree's
nodes into the scratch slots, and `PageTable.commit` moves the accepted path to the end of the text.

    slot:    0 1 2 3 4 | 5    6  7  8
    before:  a b c d e | root x  y  z      The path root -> y is accepted.
    after:   a b c d e   root y | .  .
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from eagle.core.tensors import to_device, zeros_in_huge_pages

PAGE = 32  # A page has this many slots, and each slot holds one token.
_MIN_CAPACITY_PAGES = 64  # By default, a store's tensors start with room for this many pages.
# The engine's cache pool limits the number of cached tokens. A store may exceed that limit by this
# fraction, to hold padding and scratch slots. If a single request needs even more, the store grows
# by this fraction at a time.
SPARE_SHARE = 1 / 8


def pages_for(slots: int) -> int:
    """Return the number of pages that `slots` tokens need."""
    return (slots + PAGE - 1) // PAGE


def with_spare_room(count: int) -> int:
    return count + int(count * SPARE_SHARE)


class Page:
    """A handle on one page of a store.

    Python's reference counting frees the page once no row and no saved prefix holds the handle.
    """

    __slots__ = ("_store", "number")

    def __init__(self, store: "PageStore", number: int) -> None:
        self._store = store
        self.number = number

    def __del__(self) -> None:
        self._store.release(self.number)


class PageStore:
    """Owns cache tensors of the shape [pages, planes, heads, PAGE, width], and hands out pages.

    A plane is one layer's keys, or one layer's values. The tensors double in size when they are
    full, and for a moment both sizes are in memory. If `max_pages` is set, the sizes are chosen
    from `max_pages`, `max_pages / 2`, `max_pages / 4` and so on, so that the last doubling ends
    exactly at `max_pages`. On a CPU, a page takes no physical memory until it is first written.
    """

    def __init__(self, first_pages: int = _MIN_CAPACITY_PAGES) -> None:
        self.max_pages: int | None = None
        self.tensors: dict[Hashable, Tensor] = {}
        self.version = 0  # This number rises whenever the tensors move to new addresses.
        self._min_capacity = first_pages
        self._capacity = 0
        self._pages_ever_taken = 0  # Pages from this number on have never been used.
        self._free_numbers: list[int] = []

    @property
    def pages_in_use(self) -> int:
        return self._pages_ever_taken - len(self._free_numbers)

    @property
    def page_bytes(self) -> int:
        """The memory of one page, summed over all the tensors that have been made so far."""
        total = 0
        for tensor in self.tensors.values():
            numbers_per_page = math.prod(tensor.shape[1:])
            total += numbers_per_page * tensor.itemsize
        return total

    def limit_to(self, tokens: int) -> None:
        """Set `max_pages` to fit `tokens` tokens and some spare room.

        The tensors double in size whenever they are full, until they reach `max_pages`.
        """
        self.max_pages = pages_for(with_spare_room(tokens))

    def tensor(self, name: Hashable, planes: int, like: Tensor) -> Tensor:
        """Return the tensor `name`, and create it if this is its first use.

        `planes` is the number of planes in a new tensor, where a plane is one layer's keys or one
        layer's values. `like` is an example [rows, heads, tokens, width] of what will be stored. It
        gives a new tensor its heads, width, type and device.
        """
        _, heads, _, width = like.shape
        return self.tensor_with_page_shape(name, page=(planes, heads, PAGE, width), like=like)

    def tensor_with_page_shape(self, name: Hashable, page: Sequence[int], like: Tensor) -> Tensor:
        """Return the tensor `name`, and create it if this is its first use.

        A new tensor has the shape [pages, *page], and the type and device of `like`.
        """
        if name not in self.tensors:
            self.tensors[name] = _zeros(like, (self._capacity, *page))
        return self.tensors[name]

    def reserve(self, pages: int) -> None:
        """Grow the tensors to hold at least this many pages, and keep their contents."""
        if pages <= self._capacity:
            return
        self.version += 1  # This tells CUDA graphs that the addresses they hold are out of date.
        for name, old_tensor in self.tensors.items():
            new_tensor = _zeros(old_tensor, (pages, *old_tensor.shape[1:]))
            new_tensor[: self._pages_ever_taken] = old_tensor[: self._pages_ever_taken]
            self.tensors[name] = new_tensor
        self._capacity = pages

    def take(self, count: int) -> list[Page]:
        """Hand out `count` pages that are filled with zeros.

        Reused pages must be cleared, because an earlier request may have left a NaN in them.
        Attention multiplies a masked slot's value by a weight of 0, and 0 * NaN is still NaN.
        """
        reused_count = min(count, len(self._free_numbers))
        new_numbers = range(self._pages_ever_taken, self._pages_ever_taken + count - reused_count)
        if new_numbers.stop > self._capacity:
            self.reserve(self._capacity_for(new_numbers.stop))

        # Reusing the lowest pages first touches the least memory.
        self._free_numbers.sort(reverse=True)
        reused_numbers = [self._free_numbers.pop() for _ in range(reused_count)]
        pages = [Page(self, number) for number in (*reused_numbers, *new_numbers)]
        self._pages_ever_taken = new_numbers.stop

        if reused_numbers:
            for tensor in self.tensors.values():
                tensor.index_fill_(0, to_device(reused_numbers, tensor.device), 0)
        return pages

    def release(self, number: int) -> None:
        self._free_numbers.append(number)

    def _capacity_for(self, pages: int) -> int:
        """Return the size that the tensors should grow to, when they must hold `pages` pages."""
        if self.max_pages is None:
            return max(pages, 2 * self._capacity, self._min_capacity)
        if pages > self.max_pages:
            # The scheduler lets a request exceed the limit only if that request runs alone.
            return with_spare_room(pages)
        # Take the smallest of `max_pages`, `max_pages / 2`, `max_pages / 4` and so on that is large
        # enough. Later doublings then end exactly at `max_pages`.
        capacity = self.max_pages
        while capacity // 2 >= max(pages, self._min_capacity):
            capacity //= 2
        return capacity


class ModelPages:
    """Gives all of a model's caches one store, which is freed once no cache uses it."""

    def __init__(self, new_store: Callable[[], PageStore] = PageStore) -> None:
        self._new_store = new_store
        self._store: weakref.ref[PageStore] | None = None
        self.pool_tokens: int | None = None  # If set, this is passed to `PageStore.limit_to`.

    def store(self, tokens: int = 0) -> PageStore:
        """Return the store, with room for at least `tokens` tokens."""
        store = self._store() if self._store else None
        if store is None:
            store = self._new_store()
            self._store = weakref.ref(store)
        if self.pool_tokens is not None:
            store.limit_to(self.pool_tokens)
        store.reserve(pages_for(tokens))
        return store


class Ahead(NamedTuple):
    """Describes a round that the GPU has committed, but whose result the host has not read yet.

    The next round is launched from these tensors, so the GPU need not wait for the host.
    """

    counts: Tensor
    """[rows] The number of tokens that the round added to each row."""
    max_count: int
    """An upper bound on `counts`, which the host knows without reading them."""
    roots: Tensor
    """[rows] Each row's new last token."""


class SavedRow(NamedTuple):
    """The pages of one committed text. Holding this record keeps them from being freed."""

    pages: Sequence[Page]
    length: int

    def reusable(self, length: int) -> int:
        return min(length, self.length)


class PageTable:
    """The pages and the committed length of each row of a batch.

    A row writes only beyond its committed text, so rows can safely share the pages of that text.
    """

    def __init__(self, store: PageStore, rows: int, device: torch.device) -> None:
        self.store = store
        self.device = device
        self.pages: list[list[Page]] = [[] for _ in range(rows)]
        # The lengths are kept on the host too, so that a forward pass reads nothing from a GPU.
        self.host_lengths = [0] * rows
        self._device_lengths: Tensor | None = None
        # This caches the results of `table`, which are page numbers on the device, by the number of
        # pages per row.
        self._tables_by_page_count: dict[int, Tensor] = {}
        # A GPU may commit tokens (`commit_ahead`) before the host has counted them (`settle`).
        # Until then, a row may be up to this many tokens longer than `host_lengths` says.
        self._max_uncounted_tokens = 0

    @property
    def lengths(self) -> Tensor:
        """[rows] The length of each row's committed text, on the device."""
        if self._device_lengths is None:
            self._device_lengths = to_device(self.host_lengths, self.device)
        return self._device_lengths

    @property
    def longest(self) -> int:
        """The length of the longest row.

        While the device has committed tokens that the host has not counted yet, this is only an
        upper bound.
        """
        return max(self.host_lengths) + self._max_uncounted_tokens

    def make_room(self, scratch: int) -> None:
        """Give each row enough pages for this many scratch slots."""
        for pages, length in zip(self.pages, self.host_lengths, strict=True):
            # The device may have committed tokens that `host_lengths` does not count yet.
            missing = pages_for(length + self._max_uncounted_tokens + scratch) - len(pages)
            if missing > 0:
                pages.extend(self.store.take(missing))
                self._tables_by_page_count.clear()

    def table(self, span: int) -> Tensor:
        """Return the page numbers [rows, pages] that hold each row's first `span` slots.

        A row with fewer pages is padded with the number of its first page.
        """
        page_count = pages_for(span)
        if page_count not in self._tables_by_page_count:
            rows = []
            for pages in self.pages:
                numbers = [page.number for page in pages[:page_count]]
                rows.append(numbers + numbers[:1] * (page_count - len(numbers)))
            self._tables_by_page_count[page_count] = to_device(rows, self.device)
        return self._tables_by_page_count[page_count]

    def locate(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the page number of each of `slots` [rows, slots], and its offset in that page."""
        table = self.table(PAGE * max(map(len, self.pages)))
        return table.gather(1, slots // PAGE), slots % PAGE

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Append the scratch slots `path[row, :counts[row]]` to each row's committed text.

        A `path` of None stands for the slots 0, 1, 2 and so on, which need not be moved.
        """
        if path is not None and not _is_known_to_be_in_place(path, counts):
            self._move_to_front(path[:, : max(counts)])
        self._set_lengths([old + new for old, new in zip(self.host_lengths, counts, strict=True)])

    def commit_ahead(self, path: Tensor | None, ahead: Ahead) -> None:
        """Commit on the device, before the host knows how many tokens each row accepted.

        `path` is as in `commit`. A call of `settle` must follow, to update the host's lengths. If
        rows join or leave in between, no forward pass may run until `settle` has been called.
        """
        if path is not None:
            self._move_to_front(path)
        self._device_lengths = self.lengths + ahead.counts
        self._max_uncounted_tokens += ahead.max_count

    def settle(self, counts: Sequence[int], max_count: int) -> None:
        """Add to `host_lengths` the tokens of a round that only the device has committed so far.

        Each `commit_ahead` needs one call of this method, oldest first. `counts` is the number of
        tokens that each row emitted. `max_count` is the `Ahead.max_count` with which that round was
        committed.
        """
        self._max_uncounted_tokens -= max_count
        device_lengths = self._device_lengths  # `commit` discards these.
        self.commit(path=None, counts=counts)  # `commit_ahead` has already moved the slots.
        if self._max_uncounted_tokens:
            # A later round still awaits its `settle`. Only the device's lengths include that round,
            # so they must not be rebuilt from the host's.
            self._device_lengths = device_lengths

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.pages = [self.pages[row] for row in rows]
        self._tables_by_page_count = {}
        self._set_lengths([self.host_lengths[row] for row in rows])

    def join(self, other: Self) -> None:
        self.pages = self.pages + other.pages
        self._tables_by_page_count = {}
        self._set_lengths(self.host_lengths + other.host_lengths)

    def save(self, row: int) -> Any:
        length = self.host_lengths[row]
        return SavedRow(self.pages[row][: pages_for(length)], length)

    def restore(self, row: int, saved: Any, length: int) -> None:
        """Fill an empty row with up to `length` tokens of a saved text.

        The row shares the saved text's full pages. It gets its own copy of a partly filled last
        page, because it will write to that page.
        """
        length = saved.reusable(length)
        full_pages, remainder = divmod(length, PAGE)
        self.pages[row] = list(saved.pages[:full_pages])
        self._tables_by_page_count = {}

        if remainder:
            self.pages[row].append(self.copy_of(saved.pages[full_pages], remainder))

        lengths = list(self.host_lengths)
        lengths[row] = length
        self._set_lengths(lengths)

    def copy_of(self, page: Page, num_slots: int) -> Page:
        """Return a new page that holds the first `num_slots` slots of `page`."""
        (new_page,) = self.store.take(1)
        for tensor in self.store.tensors.values():
            tensor[new_page.number, :, :, :num_slots] = tensor[page.number, :, :, :num_slots]
        return new_page

    def _move_to_front(self, path: Tensor) -> None:
        """Copy the scratch slots `path` [rows, path length] to each row's first scratch slots."""
        front = torch.arange(path.shape[1], device=path.device).expand_as(path)
        pages, offsets = self.locate(self.lengths[:, None] + torch.cat([front, path], 1))
        for tensor in self.store.tensors.values():
            to_pages, from_pages = pages.to(tensor.device).chunk(2, 1)
            to_offsets, from_offsets = offsets.to(tensor.device).chunk(2, 1)
            tensor[to_pages, :, :, to_offsets] = tensor[from_pages, :, :, from_offsets]

    def _set_lengths(self, lengths: list[int]) -> None:
        self.host_lengths = lengths
        self._device_lengths = None


@torch.inference_mode(False)
def _zeros(like: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return zeros with the type and device of `like`.

    They are made outside inference mode, because a store may be used both inside and outside it. A
    tensor that is made in inference mode cannot be written outside it.
    """
    if not like.is_cpu or 0 in size:
        return torch.zeros(size, dtype=like.dtype, device=like.device)
    memory = zeros_in_huge_pages(math.prod(size) * like.itemsize)
    return memory.view(like.dtype).view(size)


def _is_known_to_be_in_place(path: Tensor, counts: Sequence[int]) -> bool:
    """Say whether every row's path is already the slots 0, 1, 2 and so on.

    On a GPU this always returns False, because reading `path` would make the host wait.
    """
    if not path.is_cpu:
        return False
    # A path's slot numbers strictly increase. So a path of `count` slots is 0, 1, 2 and so on
    # exactly if its last slot is `count - 1`.
    rows = zip(path.tolist(), counts, strict=True)
    return all(count == 0 or slots[count - 1] == count - 1 for slots, count in rows)
