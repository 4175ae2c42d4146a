"""Draft what followed the same tokens in earlier answers.

The memory is an n-gram model with back-off. Each token of a finished answer is filed under its
*contexts*, which are the 16, 8, 5, 3 and 2 tokens before it. To draft, the longest context that has
been seen is looked up, along with its *followers*: the tokens that came next. Each recent follower
x gets the probability

    q(x) = count(x) / (all counts + 2.5 * distinct followers / length of the context)

The second term of the denominator leaves probability for a follower that has not been seen. It is
larger where the followers disagree, or the context is short.

Every entry is filed under its *owner*, the client that sent the request. So no client of a server
is given drafts from another client's answers.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.learning import InUse, Learner
from eagle.core.records import Generation
from eagle.drafters.candidates import Candidates, as_guess

_CONTEXT_LENGTHS = (16, 8, 5, 3, 2)  # The longest context is looked up first.
_MAX_CONTEXT = max(_CONTEXT_LENGTHS)
_MAX_FOLLOWERS = 16  # Only this many of a context's latest followers are counted.
_UNSEEN_WEIGHT = 2.5  # The larger this is, the more probability is left for unseen followers.

Tokens = tuple[int, ...]


class _StoredAnswer(NamedTuple):
    """An answer in the memory. It is kept so that its entries can be found again and removed."""

    owner: str
    prompt_end: Tokens  # The prompt's last tokens give the answer's first tokens their contexts.
    tokens: Tokens

    def entries(self) -> Iterator[tuple[int, int]]:
        """Yield a (context key, token) pair for every context of every token in the answer."""
        text = self.prompt_end + self.tokens
        for position in range(len(self.prompt_end), len(text)):
            for length in _CONTEXT_LENGTHS:
                if length <= position:
                    context = text[position - length : position]
                    yield _key(self.owner, context), text[position]


def _key(owner: str, context: Tokens) -> int:
    """Return the key of a context's followers. A hash takes less memory than the tokens would."""
    return hash((owner, context))


class Memory(Drafter, Learner):
    """A drafter that remembers the latest answers, up to `max_tokens` tokens in all."""

    name = "memory"
    abstains = True  # This drafter often has no guess.
    joins = True  # New requests can join a running batch.

    def __init__(self, max_tokens: int) -> None:
        # This class is both a `Learner` and a `Drafter`. A learner's `in_use` tells the engine
        # which drafter to run, so here it points to the memory itself.
        self.in_use = InUse(drafter=self)
        self.num_tokens = 0
        self._max_tokens = max_tokens
        # Both the answers and each key's list of followers are in order of age, oldest first.
        self._answers: deque[_StoredAnswer] = deque()
        self._followers: dict[int, list[int]] = {}

    def start(self, rows: int, capacity: int) -> Drafting:
        return _MemoryDrafting(self)

    def add(self, answer: Generation) -> None:
        """Remember a finished answer, unless it is private.

        If a private answer were stored, later requests could work out its text from how many of
        their drafts are accepted.
        """
        if not answer.request.is_private:
            self.remember(answer.request.owner, answer.request.prompt, answer.tokens)

    def remember(self, owner: str, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """Store an answer, and forget the oldest ones if the memory is then too full.

        The prompt serves only as context, and its tokens are never drafted.
        """
        stored = _StoredAnswer(
            owner=owner,
            prompt_end=tuple(prompt[-_MAX_CONTEXT:]),
            tokens=tuple(answer[: self._max_tokens]),
        )
        self._answers.append(stored)
        self.num_tokens += len(stored.tokens)
        for key, token in stored.entries():
            self._followers.setdefault(key, []).append(token)

        while self.num_tokens > self._max_tokens:
            self._forget_oldest()

    def candidates(self, owner: str, text: Tokens) -> Candidates:
        """Return the tokens that followed the end of `text` in the owner's answers, best first."""
        for length in _CONTEXT_LENGTHS:
            if length > len(text):
                continue
            followers = self._followers.get(_key(owner, text[-length:]))
            if followers:
                counts = Counter(followers[-_MAX_FOLLOWERS:])
                total = counts.total() + _UNSEEN_WEIGHT * len(counts) / length
                return {token: count / total for token, count in counts.most_common()}
        return {}

    def _forget_oldest(self) -> None:
        oldest = self._answers.popleft()
        self.num_tokens -= len(oldest.tokens)
        for key, _ in oldest.entries():
            followers = self._followers[key]
            del followers[0]  # The oldest answer's entries come first in every list.
            if not followers:
                del self._followers[key]


@dataclass
class _Row:
    """One answer that is being drafted. Only the last `_MAX_CONTEXT` tokens of a text are kept."""

    owner: str
    text: Tokens  # This is the end of the text so far. Its last token is the root.
    frontier: list[Tokens]  # For each frontier node, this is the text plus the path down to it.


class _MemoryDrafting(Drafting):
    """The memory drafter's state for one batch."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._rows: list[_Row] = []

    def advance(self, committed: Committed) -> None:
        self._device = committed.tokens.device
        if not self._rows:
            self._start_rows(committed)

        new_tokens = zip(self._rows, committed.next_tokens.tolist(), committed.counts, strict=True)
        for row, tokens, count in new_tokens:
            row.text = _extended(row.text, tokens[:count])
            row.frontier = [row.text]

    def guess(self) -> Guess:
        candidates = [
            self._memory.candidates(row.owner, text) for row in self._rows for text in row.frontier
        ]
        return as_guess(candidates, len(self._rows), self._device)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        levels = zip(self._rows, parents.tolist(), tokens.tolist(), strict=True)
        for row, row_parents, row_tokens in levels:
            row.frontier = [
                _extended(row.frontier[parent], [token])
                for parent, token in zip(row_parents, row_tokens, strict=True)
            ]

    def join(self, other: Self) -> None:
        self._rows += other._rows

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        for row in self._rows:
            row.frontier = [row.text]

    def _start_rows(self, prompts: Committed) -> None:
        """Make a row for each prompt, holding only its first token. `advance` adds the rest."""
        for index, first_token in enumerate(prompts.tokens[:, 0].tolist()):
            owner = prompts.owners[index] if prompts.owners else ""
            self._rows.append(_Row(owner, text=(first_token,), frontier=[]))


def _extended(text: Tokens, tokens: Sequence[int]) -> Tokens:
    """Append `tokens` to `text`, and keep only as much as the longest context needs."""
    return (*text, *tokens)[-_MAX_CONTEXT:]
