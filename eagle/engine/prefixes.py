"""The texts whose caches an engine keeps, so that later prompts need not run them again."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from eagle.core.pages import SavedRow
from eagle.core.target import SavedPrefix
from eagle.utils.sequences import common_prefix_length

Key = tuple[str, tuple[int, ...]]  # Only texts with the same first part are compared.


class Prefix(NamedTuple):
    """All that was computed for one text. It refers to pages, and holds no copy."""

    target: SavedPrefix
    features: SavedRow
    drafters: dict[str, object]


class Match(NamedTuple):
    prefix: Prefix
    length: int  # The tokens that need not run again.
    common: int  # The tokens that the texts share. A recurrent state may be kept for fewer.


class Prefixes:
    """In sorted order, the text that shares most with another one is its neighbour."""

    def __init__(self) -> None:
        self._sorted: list[Key] = []
        self._kept: dict[Key, Prefix] = {}  # The one that was used longest ago comes first.

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, scope: str, tokens: Sequence[int], prefix: Prefix) -> None:
        """It replaces a text that it continues, and is dropped if another text continues it."""
        key = scope, tuple(tokens)
        for other, length in self._neighbours(key):
            if length == len(other[1]):
                self._remove(other)
            elif length == len(tokens):
                return
        self._sorted.insert(bisect_left(self._sorted, key), key)
        self._kept[key] = prefix

    def match(self, scope: str, tokens: Sequence[int]) -> Match | None:
        """Return the text that shares the longest start with `tokens`."""
        found = [
            (self._kept[key].target.reusable(common), common, key)
            for key, common in self._neighbours((scope, tuple(tokens)))
            if common
        ]
        if not found:
            return None
        length, common, key = max(found)
        self._kept[key] = self._kept.pop(key)
        return Match(self._kept[key], length, common)

    def forget_drafters(self) -> None:
        self._kept = {key: each._replace(drafters={}) for key, each in self._kept.items()}

    def drop_oldest(self) -> None:
        self._remove(next(iter(self._kept)))

    def _remove(self, key: Key) -> None:
        del self._kept[key], self._sorted[bisect_left(self._sorted, key)]

    def _neighbours(self, key: Key) -> list[tuple[Key, int]]:
        place = bisect_left(self._sorted, key)
        near = (each for each in self._sorted[max(0, place - 1) : place + 1] if each[0] == key[0])
        return [(each, common_prefix_length(each[1], key[1])) for each in near]
