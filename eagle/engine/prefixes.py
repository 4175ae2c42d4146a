"""The prefix cache: earlier texts whose KV caches are kept, so that later prompts can skip them.

The texts are kept in a sorted list. If a prompt were inserted into that list, the text that shares
its longest prefix would be one of its two neighbours. One binary search therefore finds that text,
and no radix tree is needed.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from eagle.core.pages import SavedRow
from eagle.core.target import SavedPrefix
from eagle.utils.sequences import common_prefix_length


class _Key(NamedTuple):
    scope: str  # Only texts with the same scope may share a prefix. See `pool.cache_scope_of`.
    tokens: tuple[int, ...]


class Prefix(NamedTuple):
    """Everything that was computed for one text. It refers to pages, and holds no copy of them."""

    target: SavedPrefix
    features: SavedRow
    drafters: dict[str, object]
    """The result of each drafter's `Drafting.save`, by the drafter's name."""


class Match(NamedTuple):
    """A cached text that starts with the same tokens as a prompt."""

    prefix: Prefix
    length: int
    """The number of tokens that the target can skip."""
    common: int
    """The length of the texts' common start. For a recurrent model, `length` may be smaller."""


class Prefixes:
    """A set of cached texts, from which the least recently used can be dropped."""

    def __init__(self) -> None:
        self._sorted_keys: list[_Key] = []
        # The order of this dictionary is the order of use, with the least recent first.
        self._by_key: dict[_Key, Prefix] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    def add(self, scope: str, tokens: Sequence[int], prefix: Prefix) -> None:
        """Keep a text. If one text is the start of another, only the longer of them is kept."""
        key = _Key(scope, tuple(tokens))
        for neighbour, common in self._neighbours(key):
            if common == len(neighbour.tokens):
                self._remove(neighbour)
            elif common == len(tokens):
                return
        insort(self._sorted_keys, key)
        self._by_key[key] = prefix

    def match(self, scope: str, tokens: Sequence[int]) -> Match | None:
        """Return the cached text that lets a prompt skip the most `tokens`, and mark it as used.

        Only texts that were added with the same `scope` are considered. The scope keeps apart
        requests that must not share a cache.
        """
        candidates = []
        for key, common_length in self._neighbours(_Key(scope, tuple(tokens))):
            if common_length:
                # A recurrent model saves its state at only a few positions, so it may be able to
                # reuse less than the whole common start.
                reusable_length = self._by_key[key].target.reusable(common_length)
                candidates.append((reusable_length, common_length, key))
        if not candidates:
            return None

        reusable_length, common_length, key = max(candidates)
        prefix = self._by_key.pop(key)
        self._by_key[key] = prefix
        return Match(prefix, reusable_length, common_length)

    def forget_drafters(self) -> None:
        self._by_key = {key: prefix._replace(drafters={}) for key, prefix in self._by_key.items()}

    def drop_oldest(self) -> None:
        self._remove(next(iter(self._by_key)))

    def _remove(self, key: _Key) -> None:
        del self._by_key[key]
        del self._sorted_keys[bisect_left(self._sorted_keys, key)]

    def _neighbours(self, key: _Key) -> list[tuple[_Key, int]]:
        """Return the sorted neighbours of `key`, each with the number of first tokens it shares."""
        place = bisect_left(self._sorted_keys, key)
        adjacent = self._sorted_keys[max(0, place - 1) : place + 1]
        return [
            (neighbour, common_prefix_length(neighbour.tokens, key.tokens))
            for neighbour in adjacent
            if neighbour.scope == key.scope
        ]
