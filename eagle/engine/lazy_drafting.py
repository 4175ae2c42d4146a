"""Let a drafter pause, so that a round which does not use it costs nothing.

`--tree auto` stops drafting whenever drafts cost more time than they save. A drafter would normally
still have to read every round's tokens. `LazyDrafting` wraps the drafter's state, and only stores
those tokens. When a guess is next needed, it *catches up*: the drafter reads all that it missed in
one pass. A request that starts and ends during a pause is never read at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.picking import BestTokens, RankingNoise
from eagle.core.target_cache import TargetCache

# This is the type of `Drafter.start`, which takes the number of rows and their capacity.
Start = Callable[[int, int], Drafting]


class _Missed(NamedTuple):
    """One row's tokens from one call of `advance`, which the drafter has not read yet."""

    committed: Committed
    row_index: int


@dataclass(eq=False)
class _Row:
    """One request. The object stays the same while its index in the batch changes."""

    capacity: int
    """The most tokens that the row can come to hold, counting both its text and a tree."""
    missed: list[_Missed] = field(default_factory=list)
    """What the drafter has not read yet, oldest first."""
    missed_tokens: int = 0


class LazyDrafting(Drafting):
    """Puts off the `advance`, `join` and `keep_rows` of another `Drafting` until its next guess."""

    def __init__(
        self, drafting: Drafting, slack: int, start: Start | None = None, capacity: int = 0
    ) -> None:
        """Wrap `drafting`, whose cache has room for `slack` tokens of padding in each row.

        `start` is the drafter's `Drafter.start`. It makes a state for rows that joined during a
        pause. If `start` is None, the drafter must catch up whenever rows join or leave.
        `capacity` is the most tokens that a row can come to hold, which `start` needs to know.
        """
        self._drafting = drafting
        self._slack = slack
        self._start_drafter = start
        self._capacity = capacity
        self._rows: list[_Row] = []
        # `self._drafting` still has the rows that it had at the last catch-up. This maps each of
        # those rows to its index there.
        self._drafter_rows: dict[_Row, int] = {}
        self._have_rows_changed = False
        # This is the newest `Committed` that the drafter has not read. Unlike the entries of
        # `_Row.missed`, it still has its tree's tokens and the target's logits after them. It is
        # dropped when the rows change.
        self._latest_round: Committed | None = None
        # This is the target's cache for the present tree, until the drafter has been given it.
        self._lent_cache: TargetCache | None = None

    def advance(self, committed: Committed) -> None:
        if not self._rows:
            self._rows = [_Row(self._capacity) for _ in committed.counts]
        self._latest_round = committed
        without_logits = committed
        if committed.verified_logits is not None:
            # Logits are large, so they are not kept for every missed round.
            without_logits = replace(committed, verified_tokens=None, verified_logits=None)
        for index, (row, count) in enumerate(zip(self._rows, committed.counts, strict=True)):
            row.missed.append(_Missed(without_logits, index))
            row.missed_tokens += count

        # A catch-up pads each row's missed tokens to the largest count of any row. Catch up now,
        # before that padding outgrows the spare room in the drafter's cache.
        counts = [row.missed_tokens for row in self._rows if row in self._drafter_rows]
        if counts and max(counts) - min(counts) > self._slack:
            self._catch_up()

    def begin_tree(self, cache: TargetCache) -> None:
        self._lent_cache = cache

    def guess(self) -> Guess:
        self._prepare_to_guess()
        return self._drafting.guess()

    def best_tokens(self, count: int, noise: RankingNoise | None) -> BestTokens | None:
        self._prepare_to_guess()
        return self._drafting.best_tokens(count, noise)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._drafting.descend(parents, tokens)

    def join(self, other: Self) -> None:
        # If the drafter has read none of `other`'s rows, it can be started on them at the next
        # catch-up. That needs the function `self._start_drafter`, which may be None.
        if self._start_drafter and not other._drafter_rows:
            self._set_rows(self._rows + other._rows)
            return
        self._catch_up()
        other._catch_up()
        self._drafting.join(other._drafting)
        self._rows = self._rows + other._rows
        self._drafter_rows = _indices_of(self._rows)

    def keep_rows(self, rows: Sequence[int]) -> None:
        if not self._start_drafter:
            self._catch_up()
        self._set_rows([self._rows[row] for row in rows])

    def save(self, row: int) -> object:
        """Return the row's state as of the last catch-up, or None if the drafter never read it.

        Catching up first would cost the time that the pause is meant to avoid.
        """
        index = self._drafter_rows.get(self._rows[row])
        return None if index is None else self._drafting.save(index)

    def _set_rows(self, rows: list[_Row]) -> None:
        self._rows = rows
        self._have_rows_changed = True
        self._latest_round = None

    def _prepare_to_guess(self) -> None:
        self._catch_up()
        if self._lent_cache is not None:
            self._drafting.begin_tree(self._lent_cache)
            self._lent_cache = None

    def _catch_up(self) -> None:
        """Give `self._drafting` the batch's current rows, and all the tokens that it missed."""
        # The rows hold all the missed tokens. `_latest_round` adds only the newest round's tree and
        # logits. If the rows have changed, the tree and the logits are left out, because they may
        # not fit the new rows.
        if self._have_rows_changed:
            self._catch_up_with_changed_rows()
        elif self._latest_round:
            _read_missed(self._drafting, self._rows, self._latest_round)
        self._drafter_rows = _indices_of(self._rows)
        self._latest_round = None
        self._have_rows_changed = False

    def _catch_up_with_changed_rows(self) -> None:
        running = set(self._rows)
        old_rows = [row for row in self._drafter_rows if row in running]
        new_rows = [row for row in self._rows if row not in self._drafter_rows]

        if old_rows:
            if len(old_rows) < len(self._drafter_rows):
                self._drafting.keep_rows([self._drafter_rows[row] for row in old_rows])
            _read_missed(self._drafting, old_rows)

        if new_rows:
            assert self._start_drafter
            started = self._start_drafter(len(new_rows), max(row.capacity for row in new_rows))
            _read_missed(started, new_rows)
            if old_rows:
                self._drafting.join(started)
            else:
                self._drafting = started

        if old_rows + new_rows != self._rows:
            indices = _indices_of(old_rows + new_rows)
            self._drafting.keep_rows([indices[row] for row in self._rows])


def _read_missed(
    drafting: Drafting, rows: Sequence[_Row], latest_round: Committed | None = None
) -> None:
    """Give `drafting` all the tokens that `rows` missed, in one call of `advance`.

    Each entry of `row.missed` records one call of `advance` that was put off. `latest_round` is the
    argument of the newest such call. It is needed because `row.missed` omits the target's logits.
    If `latest_round` is given, its rows must be exactly `rows`.
    """
    # Counting the first row's entries is enough for both tests below. With a `latest_round`, all
    # rows have the same number of entries. Without one, either all rows have entries or none has.
    missed_calls = len(rows[0].missed)
    if latest_round and missed_calls == 1:
        drafting.advance(latest_round)  # Only this round was missed, so there is nothing to merge.
    elif missed_calls:
        newest_call = latest_round or rows[0].missed[-1].committed
        drafting.advance(_merged(rows, latest=newest_call))
    for row in rows:
        row.missed = []
        row.missed_tokens = 0


def _merged(rows: Sequence[_Row], latest: Committed) -> Committed:
    """Join the rows' missed tokens into one `Committed`, with any tree and logits of `latest`."""
    # Three fields come only with a prompt: `encoded` (a source text or a recording), `owners` (who
    # sent the request) and `shared` (a saved drafter state to start from). If a row missed its
    # prompt, the prompt is the first entry of `row.missed`. Either all of `rows` missed their
    # prompts or none did, so `encoded` and `owners` come out either complete or empty.
    encoded = []
    shared = []
    owners = []
    for row in rows:
        first, index = row.missed[0]
        if first.encoded:
            encoded.append(first.encoded[index])
        if first.owners:
            owners.append(first.owners[index])
        # A restarted drafter is given the text so far as a prompt, but without `shared`. Such a row
        # gets None, so that `shared` has an entry for every row.
        shared.append(first.shared[index] if first.shared else None)

    has_keys_and_values = latest.keys_and_values is not None
    return replace(
        latest,
        counts=[row.missed_tokens for row in rows],
        tokens=_joined(rows, "tokens"),
        next_tokens=_joined(rows, "next_tokens"),
        features=_joined(rows, "features"),
        keys_and_values=_joined(rows, "keys_and_values") if has_keys_and_values else None,
        encoded=encoded,
        shared=shared,
        owners=owners,
    )


def _joined(rows: Sequence[_Row], field_name: str) -> Tensor:
    """Concatenate the `Committed` field `field_name` over all that each row missed, and pad."""
    joined_rows = []
    for row in rows:
        pieces = []
        for committed, index in row.missed:
            values = getattr(committed, field_name)
            pieces.append(values[index, : committed.counts[index]])
        joined_rows.append(torch.cat(pieces))
    return pad_sequence(joined_rows, batch_first=True)


def _indices_of(rows: Sequence[_Row]) -> dict[_Row, int]:
    return {row: index for index, row in enumerate(rows)}
