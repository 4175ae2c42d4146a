"""Draft what followed the same tokens in earlier answers.

Each token of an answer is filed under the runs of tokens before it. The longest run that has been
seen gives the drafts.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Self

from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.learning import InUse, Learner
from eagle.core.records import Generation
from eagle.drafters.lookup import guess_of

_RUNS = (16, 8, 5, 3, 2)  # The lengths of the runs, longest first.
_RECENT = 16  # Only this many of a run's latest followers count.
_DOUBT = 2.5  # Each different follower counts as this many misses, over the run's length.
Run = tuple[int, ...]


class Memory(Drafter, Learner):
    name = "memory"
    abstains = joins = True

    def __init__(self, most_tokens: int) -> None:
        self.in_use, self._most = InUse(self), most_tokens
        self._followers: dict[int, list[int]] = {}  # By a hash of the owner and the run.
        # Each text has its owner, the end of its prompt, and its answer.
        self._texts, self.tokens = deque[tuple[str, Run, Run]](), 0

    def start(self, rows: int, capacity: int) -> Drafting:
        return _MemoryDrafting(self)

    def add(self, answer: Generation) -> None:
        """A private answer is left out: the count of accepted drafts would give its text away."""
        if not answer.request.is_private:
            self.remember(answer.request.owner, answer.request.prompt, answer.tokens)

    def remember(self, owner: str, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """The oldest answers make room. A prompt is never drafted."""
        self._texts.append(text := (owner, tuple(prompt[-_RUNS[0] :]), tuple(answer[: self._most])))
        self.tokens += len(text[2])
        for key, token in _entries(*text):
            self._followers.setdefault(key, []).append(token)
        while self.tokens > self._most:
            self.tokens -= len((oldest := self._texts.popleft())[2])
            for key, _ in _entries(*oldest):
                del self._followers[key][0]
                if not self._followers[key]:
                    del self._followers[key]

    def candidates(self, owner: str, before: Run) -> dict[int, float]:
        for length in (n for n in _RUNS if n <= len(before)):
            if seen := self._followers.get(hash((owner, before[-length:]))):
                counts = Counter(seen[-_RECENT:])
                total = counts.total() + _DOUBT * len(counts) / length
                return {token: count / total for token, count in counts.most_common()}
        return {}


def _entries(owner: str, prompt: Run, answer: Run) -> Iterator[tuple[int, int]]:
    text = prompt + answer
    for end in range(len(prompt), len(text)):
        yield from ((hash((owner, text[end - n : end])), text[end]) for n in _RUNS if n <= end)


class _MemoryDrafting(Drafting):
    def __init__(self, memory: Memory) -> None:
        self._memory, self._owners = memory, list[str]()
        self._roots: list[Run] = []  # The last tokens of each row's text.
        self._nodes: list[list[Run]] = []  # The same for each node of its frontier.

    def advance(self, committed: Committed) -> None:
        self._device = committed.tokens.device
        if not self._roots:
            self._owners = list(committed.owners or [""] * len(committed.counts))
            self._roots = [(first,) for first in committed.tokens[:, 0].tolist()]
        rows = zip(self._roots, committed.next_tokens.tolist(), committed.counts, strict=True)
        self._roots = [(*old, *new[:count])[-_RUNS[0] :] for old, new, count in rows]
        self._nodes = [[root] for root in self._roots]

    def guess(self) -> Guess:
        rows = zip(self._owners, self._nodes, strict=True)
        found = [self._memory.candidates(owner, node) for owner, nodes in rows for node in nodes]
        return guess_of(found, len(self._owners), self._device)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._nodes = [
            [(*nodes[parent], token)[-_RUNS[0] :] for parent, token in zip(*level, strict=True)]
            for nodes, *level in zip(self._nodes, parents.tolist(), tokens.tolist(), strict=True)
        ]

    def join(self, other: Self) -> None:
        self._owners += other._owners
        self._roots += other._roots
        self._nodes += other._nodes

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._owners = [self._owners[row] for row in rows]
        self._roots = [self._roots[row] for row in rows]
        self._nodes = [[root] for root in self._roots]
