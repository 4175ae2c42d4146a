"""Decide which requests start, which wait, and which are preempted. The scheduler runs no model.

Requests start in the order of their arrival, as soon as a row is free and the pool has pages for
their prompts. Two kinds of request are passed over for a step, and keep their place in the queue:

- A long prompt waits while another long prompt is being prefilled in chunks.
- A prompt waits while another prompt with the same start is being prefilled, and then reuses it.

If the pool fills up, the engine preempts the youngest request. That request gives its pages back,
returns to the front of the queue, and is later prefilled again with its answer so far.

If a batch raises an error, each of its requests is *suspected* of causing it, and later runs alone.
A request is represented by its `Generation`, which the code calls `answer`.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eagle.core.pages import PAGE, Page, pages_for
from eagle.core.records import Generation
from eagle.engine.pool import CachePool, cache_scope_of
from eagle.engine.prefixes import Match

# New requests wait until this share of the rows is free, so that several can be prefilled together.
_MIN_FREE_SHARE = 1 / 16
# Prompts share a prefill if it needs at most `_CHEAP_PADDING_TOKENS + real tokens / 8` tokens of
# padding. Running `_CHEAP_PADDING_TOKENS` tokens costs about as much as one more forward pass.
_CHEAP_PADDING_TOKENS = 32


class Admitted(NamedTuple):
    """A request that is about to be prefilled."""

    answer: Generation
    match: Match | None
    """The cached prefix that the request starts from."""
    num_new_tokens: int
    """The number of tokens that the target must run, beyond that prefix."""

    @property
    def num_cached_tokens(self) -> int:
        return self.match.length if self.match else 0


@dataclass(frozen=True)
class SchedulerSettings:
    max_rows: int | None = None
    chunk: int | None = None
    """At most this many tokens of a prompt are prefilled between two rounds."""
    scratch: int = 1
    """The number of slots that a round needs beyond each row's text."""
    drafters_join: bool = True
    """Whether rows can join a running batch of the drafters.

    If not, a request that speculates waits until no other such request is running.
    """
    shares_prefixes: bool = True
    """If false, the target can neither reuse a prefix nor prefill a prompt in chunks."""


class Scheduler:
    """Holds the queue of waiting requests, and the set of started requests."""

    def __init__(self, pool: CachePool, settings: SchedulerSettings) -> None:
        self._pool = pool
        self._settings = settings
        # `waiting` and `started` serve as ordered sets, from which any request can be removed
        # quickly.
        self.waiting = OrderedDict[Generation, None]()
        self.started: dict[Generation, None] = {}
        # These requests were in a batch that raised an error. Each runs alone, to find the cause.
        self._suspected_of_error: set[Generation] = set()

    def add(self, answer: Generation) -> None:
        self.waiting[answer] = None

    def admit(
        self, held_pages: Iterable[Page], token_budget: float, partly_prefilled: Generation | None
    ) -> list[Admitted]:
        """Start as many waiting requests as there is room for, and return them.

        `held_pages` are the pages of the requests that have started. `token_budget` roughly limits
        the total of new tokens in the admitted prompts, not counting long prompts that are
        prefilled in chunks. `partly_prefilled` is the request whose long prompt is being prefilled
        in chunks, if there is one.
        """
        if not self.waiting:
            return []
        free_rows = self._free_rows()
        if not free_rows:
            return []

        pages_in_use = set(held_pages)
        # One spare page is counted for each row, so that the very next round does not run out of
        # pages and preempt a request. A recurrent model's state takes `state_pages` more.
        pages_per_row = 1 + self._pool.state_pages
        promised_pages = pages_per_row * len(self.started)
        # Some drafters cannot add rows to a running batch, so that batch must end first.
        speculating_requests_must_wait = not self._settings.drafters_join and any(
            answer.request.speculates for answer in self.started
        )
        admitted: list[Admitted] = []
        passed_over: list[Generation] = []
        admitted_page_keys: set[Hashable] = set()
        short_prompt_tokens = 0

        while self.waiting and len(admitted) + len(passed_over) < free_rows:
            answer = next(iter(self.waiting))
            if speculating_requests_must_wait and answer.request.speculates:
                break
            if answer in self._suspected_of_error and self.started:
                break  # This request must run alone, so it waits until all the others have ended.

            candidate = self._with_cached_prefix(answer)
            if self._should_wait_a_step(candidate, admitted_page_keys, partly_prefilled):
                del self.waiting[answer]
                passed_over.append(answer)
                continue

            pages_in_use.update(_shared_pages(candidate))
            promised_pages += pages_per_row + self._new_pages(candidate)
            if self.started and len(pages_in_use) + promised_pages > self._pool.pages:
                break

            if self.is_long(candidate):
                partly_prefilled = answer
            else:
                short_prompt_tokens += candidate.num_new_tokens
                if admitted and short_prompt_tokens > token_budget:
                    break

            admitted.append(candidate)
            admitted_page_keys.add(self._next_page_key(answer, candidate))
            del self.waiting[answer]
            self.started[answer] = None
            if answer in self._suspected_of_error:
                break  # This request must run alone, so no other may start with it.

        self._put_first(passed_over)
        return admitted

    def groups(self, admitted: Sequence[Admitted]) -> Iterator[list[Admitted]]:
        """Split new requests into the batches that are prefilled together."""
        alone = []
        speculating = []
        plain = []
        for candidate in admitted:
            request = candidate.answer.request
            # Sharing a prefill would save a prompt with images nothing, because it runs by itself.
            has_images = bool(request.images) and self._can_prefill_in_parts(candidate.answer)
            if self.is_long(candidate) or request.scores_prompt or has_images:
                alone.append(candidate)
            elif request.speculates:
                speculating.append(candidate)
            else:
                plain.append(candidate)

        if speculating and not self._settings.drafters_join:
            # These drafters cannot merge two batches, so all their rows must share one prefill.
            yield speculating
        else:
            yield from group_by_length(speculating)
        yield from group_by_length(plain)
        for candidate in alone:
            yield [candidate]

    def is_long(self, candidate: Admitted) -> bool:
        """Say whether a request's prompt will be prefilled in chunks.

        That needs a prompt of more than one chunk, and models that can prefill it in parts.
        """
        chunk = self._settings.chunk
        if not chunk or not self._can_prefill_in_parts(candidate.answer):
            return False
        return candidate.num_new_tokens > chunk

    def preempt(self, answers: Sequence[Generation], *, suspected: bool = False) -> None:
        """Move started requests back to the front of the queue.

        If they are `suspected` of causing an error, each will later run alone.
        """
        for answer in answers:
            del self.started[answer]
        self._put_first(answers)
        if suspected:
            self._suspected_of_error.update(answers)

    def remove(self, answer: Generation) -> None:
        """Forget a request that has ended, whether it had started or was still waiting."""
        if answer in self.started:
            del self.started[answer]
        else:
            del self.waiting[answer]
        self._suspected_of_error.discard(answer)

    def _put_first(self, answers: Sequence[Generation]) -> None:
        for answer in reversed(answers):
            self.waiting[answer] = None
            self.waiting.move_to_end(answer, last=False)

    def _free_rows(self) -> float:
        """Return how many requests may start now."""
        if not self._suspected_of_error.isdisjoint(self.started):
            return 0  # A request that is suspected of causing an error is running, and runs alone.
        max_rows = self._settings.max_rows
        if max_rows is None:
            return math.inf
        free_rows = max_rows - len(self.started)
        # Start nothing until a share of the rows is free, so that several requests can share one
        # prefill.
        return free_rows if free_rows >= _MIN_FREE_SHARE * max_rows else 0

    def _with_cached_prefix(self, answer: Generation) -> Admitted:
        match = self._pool.match(answer)
        num_cached_tokens = match.length if match else 0
        return Admitted(answer, match, len(answer.context) - num_cached_tokens)

    def _new_pages(self, candidate: Admitted) -> int:
        """Return how many pages of its own a request needs for its prefill and its first round."""
        copied_tokens = candidate.num_cached_tokens % PAGE  # A partly filled page is not shared.
        return pages_for(copied_tokens + candidate.num_new_tokens + self._settings.scratch)

    def _should_wait_a_step(
        self,
        candidate: Admitted,
        admitted_page_keys: set[Hashable],
        partly_prefilled: Generation | None,
    ) -> bool:
        """Say whether a request should wait for another request's prefill.

        A long prompt waits while another, `partly_prefilled`, is being prefilled in chunks. Any
        prompt waits if it starts like one that is being prefilled, so that it can reuse that
        prompt's cache.
        """
        if partly_prefilled and self.is_long(candidate):
            return True
        # Two requests with equal keys have the same text up to the end of the candidate's first
        # uncached page. The key is None if the candidate has no such page to share.
        page_key = self._next_page_key(candidate.answer, candidate)
        if page_key is None:
            return False
        if page_key in admitted_page_keys:
            return True
        if partly_prefilled is None:
            return False
        # Passing the candidate makes both keys cover the same positions.
        return page_key == self._next_page_key(partly_prefilled, candidate)

    def _can_prefill_in_parts(self, answer: Generation) -> bool:
        """Say whether the cache for `answer` can be built in parts, and then join a running batch.

        The parts are chunks, or a reused prefix and the rest. Only a target that `shares_prefixes`
        can continue a prefill from a partly filled cache.
        """
        can_join = self._settings.drafters_join or not answer.request.speculates
        return can_join and self._settings.shares_prefixes

    def _next_page_key(self, answer: Generation, candidate: Admitted) -> Hashable:
        """Return a key made of a request's tokens, up to a page past what `candidate` has cached.

        Two requests with the same key would both compute that page, so one should wait for the
        other. That is how the samples of one prompt read it only once. The key is None if waiting
        gains nothing: if the request cannot reuse a prefix, or if a cached text already holds all
        of it but the last token, which must always run.
        """
        if answer.request.scores_prompt or not self._can_prefill_in_parts(answer):
            return None
        context = answer.cache_keys
        known_tokens = candidate.match.common if candidate.match else 0
        if len(context) <= known_tokens + 1:
            return None
        end = candidate.num_cached_tokens + PAGE
        # The scope keeps apart requests that may not share a cache, as when their salts differ.
        return (cache_scope_of(answer), *context[:end])


def group_by_length(requests: Sequence[Admitted]) -> Iterator[list[Admitted]]:
    """Split `requests` into groups of similar length, so that little of a prefill is padding."""
    group: list[Admitted] = []
    group_tokens = 0
    for request in sorted(requests, key=lambda request: -request.num_new_tokens):
        if group:
            real_tokens = group_tokens + request.num_new_tokens
            padding = group[0].num_new_tokens * (len(group) + 1) - real_tokens
            if padding > _CHEAP_PADDING_TOKENS + real_tokens // 8:
                yield group
                group = []
                group_tokens = 0
        group.append(request)
        group_tokens += request.num_new_tokens
    if group:
        yield group


def _shared_pages(candidate: Admitted) -> Sequence[Page]:
    """Return the full pages of the cached prefix that a request starts from."""
    if candidate.match is None:
        return ()
    # The features have a page for each page of the KV cache, so the pool counts only their pages.
    return candidate.match.prefix.features.pages[: candidate.num_cached_tokens // PAGE]
