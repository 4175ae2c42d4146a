"""Lend the target's cache to a drafter, in a form through which it cannot be changed.

A drafter never runs on the cache itself. It runs on a *fork*, which shares the full pages of the
committed text and has pages of its own for the rest. A forward pass writes only beyond the text, so
it writes only to the fork's own pages. Those are given back as soon as the tree has been grown.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from eagle.errors import EagleError, require

# For each row, these are the ranges of the text's positions that a fork keeps.
Spans = Sequence[Sequence[range]]


@runtime_checkable
class ForkableCache(Protocol):
    """A cache that can be lent to a drafter."""

    host_lengths: list[int]

    def fork(self, spans: Spans | None) -> Any:
        """Return a cache of the same texts, or of their `spans`, that must never be committed."""

    def keys(self, layer: int) -> Tensor:
        """Return a copy of the committed keys of one attention layer."""


class TargetCache:
    """The target's cache of a batch's texts, which a drafter can read but not change.

    `Drafting.begin_tree` gets one for each round, and it is valid until that round's tree has been
    grown. To run the target on it, give it to `DraftTarget.walk`.
    """

    roots: Tensor
    """`[rows]` The token that follows each row's cached text. The target has not run it yet."""
    lengths: list[int]
    """The number of tokens that each row has in the cache."""

    def __init__(self, cache: ForkableCache, roots: Tensor) -> None:
        self.roots = roots.clone()
        self.lengths = list(cache.host_lengths)
        self._cache: ForkableCache | None = cache
        self._forks: list[Any] = []

    def keys(self, layer: int) -> Tensor:
        """Return a copy of the keys `[rows, kv_heads, max(lengths), head_dim]` of one layer.

        `layer` counts only the layers that have attention. The keys include their rotation, and are
        zero beyond each row's length. With them, a drafter can choose the parts of a text to read.
        """
        return open_cache(self).keys(layer)


def open_cache(lent: TargetCache) -> ForkableCache:
    """Return the cache behind `lent`, or raise an error if its round is over."""
    if lent._cache is None:
        raise EagleError(
            "a drafter used the TargetCache of an earlier round; start a new walk in each call of "
            "begin_tree(), and use it only in guess() and descend()"
        )
    return lent._cache


def fork_of(lent: TargetCache, spans: Spans | None) -> Any:
    """Return a new fork of a lent cache. It is emptied when the loan ends."""
    fork = open_cache(lent).fork(spans)
    lent._forks.append(fork)
    return fork


@contextmanager
def lend(cache: object, roots: Tensor) -> Iterator[TargetCache]:
    """Yield `cache` as a `TargetCache`, and take back its forks' pages afterwards."""
    require(
        isinstance(cache, ForkableCache),
        "a drafter that runs the target needs the target's own cache, which this run does not have",
    )
    assert isinstance(cache, ForkableCache)
    lent = TargetCache(cache, roots)
    try:
        yield lent
    finally:
        lent._cache = None
        for fork in lent._forks:
            fork.keep_rows([])
