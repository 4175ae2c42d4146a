"""What a cache and a drafter must provide to run inside a CUDA graph.

A graph replays recorded kernels, so every tensor must keep its shape and its address. Sizes are
therefore rounded up to a few buckets, and whatever changes between rounds, such as the rows'
lengths and pages, is passed in as a tensor.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from eagle.core.drafter import Drafting
from eagle.core.pages import Ahead, PageStore
from eagle.core.target import Cache


def bucket(size: int) -> int:
    """Round `size` up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    # Each doubling has two buckets, so the step is a quarter of the next power of two.
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return (size + step - 1) // step * step


class FixedRows(NamedTuple):
    """The input tensors through which a graph finds the rows of a cache."""

    numbers: tuple[Tensor, ...]
    """The graph's copy of `StaticCache.row_numbers`."""
    table: Tensor
    """[rows, pages] The graph's copy of the page table."""
    span: int
    """The number of slots that attention covers in each row."""


class StaticCache(Cache, Protocol):
    """A paged cache that can be used inside a graph."""

    store: PageStore

    @property
    def longest(self) -> int:
        """An upper bound on the rows' lengths, which includes any round that is not yet settled."""

    def commit_ahead(self, path: Tensor | None, ahead: Ahead) -> None:
        """Commit the accepted paths on the device, before the host knows how long they are."""

    def settle(self, counts: Sequence[int], max_count: int) -> None:
        """Tell the host the counts of the oldest `commit_ahead`. A stop may have lowered them."""

    @property
    def row_numbers(self) -> tuple[Tensor, ...]:
        """The tensors [rows, ...] that describe each row to a forward pass, such as its length."""

    def make_fixed_room(self, rows: int, scratch: int) -> None:
        """Prepare `scratch` slots in each row, for a graph that was captured with `rows` rows."""

    def table(self, span: int) -> Tensor:
        """Return the page numbers [rows, n] that hold each row's first `span` slots."""

    def fixed(self, rows: FixedRows) -> AbstractContextManager[None]:
        """Return a context in which a forward pass reads `rows` in place of the cache's own."""


class StaticDrafting(Drafting):
    """The state of a `capturable` drafter. Between rounds, `cache` and `states` hold all of it."""

    cache: StaticCache | None = None
    states: Tensor
    """[rows, nodes, width] The hidden state of each node of the frontier."""

    def scratch(self, expansions: int) -> int:
        """Return how many scratch slots the cache needs if `expansions` nodes get children."""
        return expansions

    @abstractmethod
    def start_at(self, states: Tensor) -> None:
        """Reset the frontier to the roots, whose hidden `states` are [rows, 1, width]."""

    @abstractmethod
    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """Read each row's accepted path, and return the hidden states of the new roots.

        `last` [rows, 1] is the column at which each path ends. The paths stay in the cache's
        scratch slots until the caller commits them.
        """
