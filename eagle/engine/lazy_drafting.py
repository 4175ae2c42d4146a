"""Let a drafter pause. It reads the tokens that it missed when it is next asked for a guess.

A request that comes and goes during a pause is never read at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed, Drafting, Guess

Start = Callable[[int, int], Drafting]  # It is a drafter's `start`.


@dataclass(eq=False)
class _Row:
    capacity: int
    missed: list[tuple[Committed, int]] = field(default_factory=list)  # Each has the row's place.
    count: int = 0  # The tokens in those.


class LazyDrafting(Drafting):
    def __init__(
        self, drafting: Drafting, slack: int, start: Start | None = None, capacity: int = 0
    ) -> None:
        """Catching up pads each row to the longest. The cache has room for `slack` such tokens.

        Without `start`, it also catches up whenever rows leave or join.
        """
        self._drafting, self._slack, self._start, self._capacity = drafting, slack, start, capacity
        self._rows: list[_Row] = []
        self._read: dict[_Row, int] = {}  # The rows that `_drafting` has, and their places in it.
        self._last: Committed | None = None  # The last missed round, unless rows have changed.
        self._has_changed = False  # Rows have left or joined since it last caught up.

    def advance(self, committed: Committed) -> None:
        self._rows = self._rows or [_Row(self._capacity) for _ in committed.counts]
        self._last, kept = committed, replace(committed, verified_tokens=None, verified_logits=None)
        for place, (row, count) in enumerate(zip(self._rows, committed.counts, strict=True)):
            row.missed.append((kept, place))
            row.count += count
        counts = [row.count for row in self._rows if row in self._read]
        if counts and max(counts) - min(counts) > self._slack:
            self._catch_up()

    def guess(self) -> Guess:
        self._catch_up()
        return self._drafting.guess()

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)

    def join(self, other: Self) -> None:
        if self._start and not other._read:
            self._change(self._rows + other._rows)
            return
        self._catch_up()
        other._catch_up()
        self._drafting.join(other._drafting)
        self._rows = self._rows + other._rows
        self._read = _places_of(self._rows)

    def keep_rows(self, rows: Sequence[int]) -> None:
        if not self._start:
            self._catch_up()
        self._change([self._rows[row] for row in rows])

    def save(self, row: int) -> object:
        """Only what the drafter has read is saved. Catching up for that would waste the pause."""
        place = self._read.get(self._rows[row])
        return None if place is None else self._drafting.save(place)

    def _change(self, rows: list[_Row]) -> None:
        self._rows, self._has_changed, self._last = rows, True, None

    def _catch_up(self) -> None:
        if not self._has_changed:
            if self._last:
                self._advance(self._drafting, self._rows, self._last)
            self._read = _places_of(self._rows)
            self._last = None
            return
        present = set(self._rows)
        old = [row for row in self._read if row in present]
        new = [row for row in self._rows if row not in self._read]
        if old:
            if len(old) < len(self._read):
                self._drafting.keep_rows([self._read[row] for row in old])
            self._advance(self._drafting, old)
        if new:
            assert self._start
            started = self._start(len(new), max(row.capacity for row in new))
            self._advance(started, new)
            if old:
                self._drafting.join(started)
            else:
                self._drafting = started
        if old + new != self._rows:
            places = _places_of(old + new)
            self._drafting.keep_rows([places[row] for row in self._rows])
        self._read = _places_of(self._rows)
        self._last = None
        self._has_changed = False

    def _advance(
        self, drafting: Drafting, rows: Sequence[_Row], last: Committed | None = None
    ) -> None:
        """`last` is the latest round of exactly these rows, with the nodes that it verified."""
        if last and len(rows[0].missed) == 1:
            drafting.advance(last)
        elif rows[0].missed:
            firsts = [row.missed[0] for row in rows]
            fields = {name: _joined(rows, name) for name in ("tokens", "next_tokens", "features")}
            if firsts[0][0].keys_and_values is not None:
                fields["keys_and_values"] = _joined(rows, "keys_and_values")
            whole = replace(
                last or rows[0].missed[-1][0],
                counts=[row.count for row in rows],
                encoded=[first.encoded[place] for first, place in firsts if first.encoded],
                # A row that was restarted in mid-answer shares nothing, but must keep its place.
                shared=[first.shared[place] if first.shared else None for first, place in firsts],
                owners=[first.owners[place] for first, place in firsts if first.owners],
                **fields,
            )
            drafting.advance(whole)
        for row in rows:
            row.missed, row.count = [], 0


def _places_of(rows: Sequence[_Row]) -> dict[_Row, int]:
    return {row: place for place, row in enumerate(rows)}


def _joined(rows: Sequence[_Row], name: str) -> Tensor:
    parts = (
        [getattr(each, name)[place, : each.counts[place]] for each, place in row.missed]
        for row in rows
    )
    return pad_sequence(list(map(torch.cat, parts)), batch_first=True)
