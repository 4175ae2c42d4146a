"""Decide which requests start, which wait, and which give their memory back. It runs no model."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eagle.core.pages import PAGE, Page, pages_for
from eagle.core.records import Generation
from eagle.engine.pool import CachePool, scope_of
from eagle.engine.prefixes import Match

_REFILL_SHARE = 16  # New requests wait until 1/16 of the rows are free, and share a prefill.
_FREE_PADDING = 32  # This many padding tokens cost about as much as one more forward pass.


class Admitted(NamedTuple):
    answer: Generation
    match: Match | None
    fresh: int  # The tokens that the target must run.


@dataclass(frozen=True)
class SchedulerSettings:
    max_rows: int | None = None
    chunk: int | None = None  # The most tokens that are read between two rounds.
    scratch: int = 1  # The slots that a round needs beyond a row's text.
    drafters_join: bool = True  # If not, the requests that draft start together, as one batch.
    shares_prefixes: bool = True  # If not, a prompt cannot be read in chunks either.


class Scheduler:
    """Requests start in their order. One that is interrupted goes on later from its last token."""

    def __init__(self, pool: CachePool, settings: SchedulerSettings) -> None:
        self._pool, self._settings = pool, settings
        self.waiting = OrderedDict[Generation, None]()  # It is a queue that any member can leave.
        self.started: dict[Generation, None] = {}  # It is a set, with the oldest first.
        self._suspects: set[Generation] = set()  # Their batch broke down, so each runs alone.

    def add(self, answer: Generation) -> None:
        self.waiting[answer] = None

    def admit(
        self, held: Iterable[Page], budget: float, reading: Generation | None
    ) -> list[Admitted]:
        """Start the waiting requests that have room, and about `budget` tokens of short prompts.

        `held` are the pages of the started requests. The long prompt of `reading` is half read.
        """
        if not (self.waiting and (rows := self._free_rows())):
            return []
        in_use, admitted, passed = set(held), list[Admitted](), list[Generation]()
        per_row = 1 + self._pool.state_pages
        promised, openings, spent = per_row * len(self.started), set[Hashable](), 0
        is_closed = not self._settings.drafters_join and any(map(_speculates, self.started))
        while self.waiting and len(admitted) + len(passed) < rows:
            answer = next(iter(self.waiting))
            if (is_closed and _speculates(answer)) or (answer in self._suspects and self.started):
                break
            match = self._pool.match(answer)
            reused = match.length if match else 0
            new = Admitted(answer, match, len(answer.context) - reused)
            opening = self._opening(answer, reused)
            # A prompt that begins as a starting one does waits for that work, and then shares it.
            if (self.is_long(new) and reading) or (
                opening and (opening in openings or opening == self._opening(reading, reused))
            ):
                del self.waiting[answer]
                passed.append(answer)
                continue
            in_use.update(match.prefix.features.pages[: reused // PAGE] if match else ())
            # Each row is promised a spare page, so that the next round interrupts none.
            promised += per_row + pages_for(reused % PAGE + new.fresh + self._settings.scratch)
            if self.started and len(in_use) + promised > self._pool.pages:
                break
            if self.is_long(new):
                reading = answer
            elif (spent := spent + new.fresh) > budget and admitted:
                break
            openings.add(opening)
            admitted.append(new)
            del self.waiting[answer]
            self.started[answer] = None
            if answer in self._suspects:
                break
        self._put_first(passed)
        return admitted

    def groups(self, admitted: Sequence[Admitted]) -> Iterator[list[Admitted]]:
        """Split new requests into the batches that are prefilled together."""
        alone = [n for n in admitted if self.is_long(n) or n.answer.request.scores_prompt]
        for speculates in (True, False):
            own = [n for n in admitted if _speculates(n.answer) == speculates and n not in alone]
            if own and speculates and not self._settings.drafters_join:
                yield own
            else:
                yield from group_by_length(own)
        yield from ([each] for each in alone)

    def is_long(self, new: Admitted) -> bool:
        """Say whether a prompt is read in chunks."""
        return self._may_wait(new.answer) and new.fresh > (self._settings.chunk or math.inf)

    def interrupt(self, answers: Sequence[Generation], *, suspected: bool = False) -> None:
        """Put started requests at the front of the queue."""
        for answer in answers:
            del self.started[answer]
        self._put_first(answers)
        self._suspects.update(answers if suspected else ())

    def remove(self, answer: Generation) -> None:
        if answer in self.started:
            del self.started[answer]
        else:
            del self.waiting[answer]
        self._suspects.discard(answer)

    def _put_first(self, answers: Sequence[Generation]) -> None:
        for answer in reversed(answers):
            self.waiting[answer] = None
            self.waiting.move_to_end(answer, last=False)

    def _free_rows(self) -> float:
        most = self._settings.max_rows
        if not self._suspects.isdisjoint(self.started):
            return 0
        if most is None:
            return math.inf
        free = most - len(self.started)
        return free if free * _REFILL_SHARE >= most else 0

    def _may_wait(self, answer: Generation) -> bool:
        joins = self._settings.drafters_join or not _speculates(answer)
        return joins and self._settings.shares_prefixes

    def _opening(self, answer: Generation | None, reused: int) -> Hashable:
        """Return the context up to a page beyond its cached part, or None if it cannot share."""
        if answer is None or answer.request.scores_prompt or not self._may_wait(answer):
            return None
        context, end = answer.context, reused + PAGE
        return (scope_of(answer), *context[:end]) if len(context) > end else None


def group_by_length(rows: Sequence[Admitted]) -> Iterator[list[Admitted]]:
    """Split `rows` so that little of a group's prefill is padding."""
    group, tokens = list[Admitted](), 0
    for row in sorted(rows, key=lambda row: -row.fresh):
        tokens += row.fresh
        if group and group[0].fresh * (len(group) + 1) - tokens > _FREE_PADDING + tokens // 8:
            yield group
            group, tokens = [], row.fresh
        group.append(row)
    if group:
        yield group


def _speculates(answer: Generation) -> bool:
    return answer.request.speculates
