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
    # There are two buckets per doubling, such as 12 and 16 for the sizes 9 to 16. Their spacing is
    # a quarter of the power of two that ends the range.
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return (size + step - 1) // step * step


class FixedRows(NamedTuple):
    """The input tensors through which a graph finds the rows of a cache."""

    numbers: tuple[Tensor, ...]
    """The graph's copy of `StaticCache.per_row_tensors`, such as the rows' lengths."""
    table: Tensor
    """[rows, pages] The graph's copy of the page table."""
    span: int
    """The number of slots that attention covers in each row."""


class StaticCache(Cache, Protocol):
    """A paged cache that can be used inside a graph."""

    store: PageStore

    @property
    def longest(self) -> int:
        """An upper bound on the rows' lengths, including tokens that the host has not counted."""

    def commit_ahead(self, path: Tensor | None, ahead: Ahead) -> None:
        """Commit the accepted paths on the device, before the host knows how long they are.

        `path` [rows, path length] lists each row's accepted scratch slots. None stands for the
        slots 0, 1, 2 and so on. `ahead.counts` holds the paths' lengths, on the device.
        """

    def settle(self, counts: Sequence[int], max_count: int) -> None:
        """Update the host's lengths for the oldest round that only the device has committed.

        `counts` holds the number of tokens that each row really emitted. That is fewer than the
        device committed if the answer ended in the middle of its accepted path. `max_count` is the
        upper bound that the host assumed meanwhile, the `Ahead.max_count` given to `commit_ahead`.
        """

    @property
    def per_row_tensors(self) -> tuple[Tensor, ...]:
        """The tensors [rows, ...] that describe each row to a forward pass, such as its length."""

    def make_room_for_graph(self, rows: int, scratch: int) -> None:
        """Prepare `scratch` slots in each row, for a graph that was captured with `rows` rows."""

    def table(self, span: int) -> Tensor:
        """Return the page numbers [rows, pages] that hold each row's first `span` slots."""

    def fixed(self, rows: FixedRows) -> AbstractContextManager[None]:
        """Return a context in which a forward pass takes its lengths and page table from `rows`."""


class StaticDrafting(Drafting):
    """The state of a drafter that a CUDA graph can replay (`Drafter.capturable`).

    Between two rounds, the whole state must be in `cache` and `states`.
    """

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
        """Run the drafter over each row's accepted path, and return the new roots' hidden states.

        `features` [rows, path length, width] holds the target's hidden states at the path's nodes,
        and `next_tokens` [rows, path length] holds the token that follows each of those nodes.
        `last` [rows, 1] is the index of each path's last node before its padding. The paths stay in
        the cache's scratch slots until the caller commits them.
        """
