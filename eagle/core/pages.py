"""Cache memory in pages. A row is a list of pages, so rows join, leave and share without a copy."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from eagle.core.tensors import to_device, zeros_in_huge_pages

PAGE = 32  # The slots in a page. Each slot holds one token.
_FIRST_PAGES = 64
# A store may hold this share more than its pool counts, for padding and for scratch slots. Beyond
# that, it grows by this share at a time.
SPARE_SHARE = 1 / 8


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


def with_spare_room(count: int) -> int:
    return count + int(count * SPARE_SHARE)


class Page:
    """A page is free again once no row and no saved prefix refers to it."""

    __slots__ = ("_store", "number")

    def __init__(self, store: "PageStore", number: int) -> None:
        self._store, self.number = store, number

    def __del__(self) -> None:
        self._store.release(self.number)


class PageStore:
    """Tensors of [pages, planes, heads, PAGE, width]. A plane is one layer's keys or values.

    A CPU backs a page with memory only when it is first written. On a GPU the tensors double when
    they are full, and each is held in both sizes while it is copied. With a limit, the sizes are
    the limit and its halves, so the last doubling ends exactly there.
    """

    def __init__(self, first_pages: int = _FIRST_PAGES) -> None:
        self._first_pages = first_pages
        self.most_pages: int | None = None
        self.tensors: dict[Hashable, Tensor] = {}
        self.version = 0  # It rises whenever the tensors move.
        self._room = self._made = 0  # The pages that the tensors have, and those ever taken.
        self._free: list[int] = []

    @property
    def pages_in_use(self) -> int:
        return self._made - len(self._free)

    @property
    def page_bytes(self) -> int:
        """The memory of one page, in all the tensors that have been made so far."""
        total = 0
        for tensor in self.tensors.values():
            numbers_per_page = math.prod(tensor.shape[1:])
            total += numbers_per_page * tensor.itemsize
        return total

    def limit_to(self, tokens: int) -> None:
        """Stop doubling at the size that a pool of this many tokens needs."""
        self.most_pages = pages_for(with_spare_room(tokens))

    def tensor(self, name: Hashable, planes: int, like: Tensor) -> Tensor:
        """Return the tensor `name`. A new one is for vectors `like` [rows, heads, n, width]."""
        return self.shaped(name, (planes, like.shape[1], PAGE, like.shape[3]), like)

    def shaped(self, name: Hashable, page: Sequence[int], like: Tensor) -> Tensor:
        """Return the tensor `name`. A new one has pages of the shape `page`."""
        if name not in self.tensors:
            self.tensors[name] = _zeros(like, (self._room, *page))
        return self.tensors[name]

    def reserve(self, pages: int) -> None:
        """Make room for this many pages. The pages so far are copied if the tensors must move."""
        if pages > self._room:
            self.version += 1
            for name, old in self.tensors.items():
                new = _zeros(old, (pages, *old.shape[1:]))
                new[: self._made] = old[: self._made]
                self.tensors[name] = new
            self._room = pages

    def take(self, count: int) -> list[Page]:
        """The pages hold zeros, because a masked slot is still multiplied and must not be NaN."""
        reused = min(count, len(self._free))
        made = self._made + count - reused
        if made > self._room:
            self.reserve(self._room_for(made))
        self._free.sort(reverse=True)  # Taking the lowest pages first touches the least memory.
        numbers = [self._free.pop() for _ in range(reused)]
        pages = [Page(self, number) for number in (*numbers, *range(self._made, made))]
        self._made = made
        for tensor in self.tensors.values() if numbers else ():
            tensor.index_fill_(0, to_device(numbers, tensor.device), 0)
        return pages

    def release(self, number: int) -> None:
        self._free.append(number)

    def _room_for(self, pages: int) -> int:
        if self.most_pages is None:
            return max(pages, 2 * self._room, self._first_pages)
        if pages > self.most_pages:  # Only a request that runs alone may outgrow the pool.
            return with_spare_room(pages)
        room = self.most_pages
        while room // 2 >= max(pages, self._first_pages):
            room //= 2
        return room


class ModelPages:
    """The store that all of a model's caches share. It is freed when nothing uses it."""

    def __init__(self, new_store: Callable[[], PageStore] = PageStore) -> None:
        self._new_store = new_store
        self._store: Callable[[], PageStore | None] = lambda: None
        self.pool_tokens: int | None = None  # The size of the pool that the store serves.

    def store(self, tokens: int = 0) -> PageStore:
        """Return the store, with room for at least `tokens`."""
        store = self._store() or self._new_store()
        self._store = weakref.ref(store)
        if self.pool_tokens is not None:
            store.limit_to(self.pool_tokens)
        store.reserve(pages_for(tokens))
        return store


class Ahead(NamedTuple):
    """The tokens of a round that the device has committed, and that the host has not read yet."""

    counts: Tensor  # [rows]
    most: int  # No count is larger.
    roots: Tensor  # [rows] The last token of each row.


class SavedRow(NamedTuple):
    pages: Sequence[Page]
    length: int

    def reusable(self, length: int) -> int:
        return min(length, self.length)


class PageTable:
    """Each row is a committed prefix, then scratch slots that the next forward overwrites.

    A row writes only beyond its prefix, so other rows may share the pages that the prefix fills.
    """

    _lengths: Tensor | None

    def __init__(self, store: PageStore, rows: int, device: torch.device) -> None:
        self.store, self.device = store, device
        self.pages: list[list[Page]] = [[] for _ in range(rows)]
        self._tables: dict[int, Tensor] = {}
        self._ahead = 0  # The device's rows may be this much longer than `host_lengths` say.
        self._set_lengths([0] * rows)

    @property
    def lengths(self) -> Tensor:
        """[rows] The length of each prefix."""
        if self._lengths is None:
            self._lengths = to_device(self.host_lengths, self.device)
        return self._lengths

    @property
    def longest(self) -> int:
        return max(self.host_lengths) + self._ahead

    def make_room(self, scratch: int) -> None:
        """Give each row the pages for this many scratch slots."""
        for pages, length in zip(self.pages, self.host_lengths, strict=True):
            if (lacking := pages_for(length + self._ahead + scratch) - len(pages)) > 0:
                pages += self.store.take(lacking)
                self._tables.clear()

    def table(self, span: int) -> Tensor:
        """Return the pages [rows, n] of the first `span` slots. A short row repeats its first."""
        width = pages_for(span)
        if width not in self._tables:
            numbers = ([page.number for page in pages[:width]] for pages in self.pages)
            padded = [row + row[:1] * (width - len(row)) for row in numbers]
            self._tables[width] = to_device(padded, self.device)
        return self._tables[width]

    def locate(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the page of each of the `slots` [rows, n], and its place in that page."""
        table = self.table(PAGE * max(map(len, self.pages)))
        return table.gather(1, slots // PAGE), slots % PAGE

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Make the first `counts[row]` scratch slots of `path` [rows, n] part of the prefix."""
        if path is not None and not (path.is_cpu and _is_in_place(path.tolist(), counts)):
            self._gather(path[:, : max(counts)])
        self._set_lengths([old + new for old, new in zip(self.host_lengths, counts, strict=True)])

    def commit_ahead(self, path: Tensor | None, ahead: Ahead) -> None:
        """Until this is settled, no forward pass may follow a change of the rows."""
        if path is not None:
            self._gather(path)
        self._lengths, self._ahead = self.lengths + ahead.counts, self._ahead + ahead.most

    def settle(self, counts: Sequence[int], most: int) -> None:
        on_device, self._ahead = self._lengths, self._ahead - most
        self.commit(None, counts)
        if self._ahead:
            self._lengths = on_device

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.pages, self._tables = [self.pages[row] for row in rows], {}
        self._set_lengths([self.host_lengths[row] for row in rows])

    def join(self, other: Self) -> None:
        self.pages, self._tables = self.pages + other.pages, {}
        self._set_lengths(self.host_lengths + other.host_lengths)

    def save(self, row: int) -> Any:
        length = self.host_lengths[row]
        return SavedRow(self.pages[row][: pages_for(length)], length)

    def restore(self, row: int, saved: Any, length: int) -> None:
        """Only a page that the reused tokens do not fill is copied."""
        length = saved.reusable(length)
        whole, rest = divmod(length, PAGE)
        self.pages[row], self._tables = list(saved.pages[:whole]), {}
        if rest:
            self.pages[row] += self.store.take(1)
            own, shared = self.pages[row][whole].number, saved.pages[whole].number
            for tensor in self.store.tensors.values():
                tensor[own, :, :, :rest] = tensor[shared, :, :, :rest]
        self._set_lengths([*self.host_lengths[:row], length, *self.host_lengths[row + 1 :]])

    def _gather(self, path: Tensor) -> None:
        in_order = torch.arange(path.shape[1], device=path.device).expand_as(path)
        located = self.locate(self.lengths[:, None] + torch.cat([in_order, path], 1))
        for tensor in self.store.tensors.values():
            pages, places = (each.to(tensor.device).chunk(2, 1) for each in located)
            tensor[pages[0], :, :, places[0]] = tensor[pages[1], :, :, places[1]]

    def _set_lengths(self, lengths: list[int]) -> None:
        self.host_lengths = lengths  # With this copy, a forward pass reads nothing from the device.
        self._lengths = None


@torch.inference_mode(False)  # A later caller may write to the tensor in any mode.
def _zeros(like: Tensor, size: tuple[int, ...]) -> Tensor:
    if not like.is_cpu or 0 in size:
        return torch.zeros(size, dtype=like.dtype, device=like.device)
    return zeros_in_huge_pages(math.prod(size) * like.itemsize).view(like.dtype).view(size)


def _is_in_place(paths: Sequence[Sequence[int]], counts: Sequence[int]) -> bool:
    """A path ascends, so its last slot tells whether it fills the first ones."""
    return all(not n or path[n - 1] == n - 1 for path, n in zip(paths, counts, strict=True))
