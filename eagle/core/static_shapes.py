"""What a CUDA graph needs from a cache and a drafter: static shapes at fixed addresses."""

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
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // step) * step


class FixedRows(NamedTuple):
    """The tensors through which a graph finds a cache's rows."""

    numbers: tuple[Tensor, ...]  # The cache's `row_numbers`.
    table: Tensor  # [rows, pages]
    span: int  # Attention covers this many slots.


class StaticCache(Cache, Protocol):
    """A `PageTable` that can run under a graph."""

    store: PageStore

    @property
    def longest(self) -> int:
        """No row is longer than this, even on a device that is ahead of the host."""

    def commit_ahead(self, path: Tensor | None, ahead: Ahead) -> None:
        """Do what `commit` does, before the host knows the counts."""

    def settle(self, counts: Sequence[int], most: int) -> None:
        """Give the host the counts of the oldest `commit_ahead`. A stop may have lowered them."""

    @property
    def row_numbers(self) -> tuple[Tensor, ...]: ...

    def make_fixed_room(self, rows: int, scratch: int) -> None:
        """Prepare scratch slots that a graph of this many rows can address."""

    def table(self, span: int) -> Tensor: ...

    def fixed(self, rows: FixedRows) -> AbstractContextManager[None]:
        """Within this context, a forward pass reads `rows` in place of the cache's own."""


class StaticDrafting(Drafting):
    """The state of a `capturable` drafter. Between rounds it is all in `cache` and `states`."""

    cache: StaticCache | None = None
    states: Tensor  # [rows, nodes, width] One state for each node of the frontier.

    def scratch(self, expansions: int) -> int:
        """Return the cache's scratch slots for a tree in which so many nodes get children."""
        return expansions

    @abstractmethod
    def start_at(self, states: Tensor) -> None:
        """Reset the frontier to the roots, whose `states` are [rows, 1, width]."""

    @abstractmethod
    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """Read the columns 0 to `last` [rows, 1], and return the states of the new roots.

        The columns stay in the cache's scratch slots until the caller commits them.
        """
