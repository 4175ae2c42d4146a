"""Draft without a model, from the text itself.

The drafter copies what followed the text's longest repeated suffix. It also reuses the target's
best tokens from the last time that it read the same token (Token Recycling, Luo et al., 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.ranking import largest
from eagle.drafters.suffix_automaton import SuffixAutomaton

CANDIDATES = 8  # The target's best tokens that are kept for each token.
# Trees and schedules need probabilities. These two estimates provide them.
_EVEN_MATCH = 2  # After a match of this length, the copied token is right half the time.
_RECYCLED_TRUST = 0.5  # The target ranked the reused tokens in another context.


class LookupDrafter(Drafter):
    abstains = joins = True

    def __init__(self, *, recycles: bool = True) -> None:
        self._recycles = recycles

    def start(self, rows: int, capacity: int) -> "LookupDrafting":
        return LookupDrafting(rows, self._recycles)

    def beside_a_model(self) -> "LookupDrafter":
        """A model guesses better than recycled tokens do, and they would hide the good copies."""
        return LookupDrafter(recycles=False)


@dataclass
class _Row:
    """One answer's history. If answers shared it, their rounds would depend on each other."""

    matcher: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    recycled: dict[int, dict[int, float]] = field(default_factory=dict)
    # Each frontier node has its token, and a flag that says whether its whole path is a copy.
    nodes: list[tuple[int, bool]] = field(default_factory=list)

    def candidates(self, token: int, copies: bool, depth: int) -> dict[int, float]:
        length = self.matcher.match_length + depth if copies else 0
        trust = length / (length + _EVEN_MATCH)
        rest = (1 - trust) * _RECYCLED_TRUST
        found = {each: rest * p for each, p in self.recycled.get(token, {}).items()}
        if copies:
            copied = self.matcher.continuation(depth)
            found[copied] = found.get(copied, 0.0) + trust
        return found


class LookupDrafting(Drafting):
    def __init__(self, rows: int, recycles: bool) -> None:
        self._rows, self._depth, self._recycles = [_Row() for _ in range(rows)], 0, recycles

    def advance(self, committed: Committed) -> None:
        self._device, self._depth = committed.tokens.device, 0
        for row, encoded in zip(self._rows, committed.encoded, strict=False):
            for token in encoded.prompt.user_tokens:  # An answer often copies its source.
                row.matcher.append(token)
        news = zip(committed.tokens.tolist(), committed.next_tokens.tolist(), strict=True)
        for row, count, (tokens, following) in zip(self._rows, committed.counts, news, strict=True):
            for token in following[:count] if row.nodes else [tokens[0], *following[:count]]:
                row.matcher.append(token)
            row.nodes = [(row.matcher.text[-1], row.matcher.match_length > 0)]
        verified, logits = committed.verified_tokens, committed.verified_logits
        if self._recycles and verified is not None and logits is not None:
            self._recycle(verified, logits)

    def guess(self) -> Guess:
        found = [row.candidates(*node, self._depth) for row in self._rows for node in row.nodes]
        return guess_of(found, len(self._rows), self._device)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        for row, above, level in zip(self._rows, parents.tolist(), tokens.tolist(), strict=True):
            row.nodes = [
                (token, row.nodes[parent][1] and token == row.matcher.continuation(self._depth))
                for parent, token in zip(above, level, strict=True)
            ]
        self._depth += 1

    def join(self, other: Self) -> None:
        self._rows += other._rows

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def _recycle(self, tokens: Tensor, logits: Tensor) -> None:
        best, places = largest(logits, min(CANDIDATES, logits.shape[2]))
        chances = best.float().softmax(-1)  # A softmax over these alone is much cheaper.
        tables = zip(tokens.tolist(), places.tolist(), chances.tolist(), strict=True)
        for row, table in zip(self._rows, tables, strict=True):
            # In reverse order, the node nearest the root is written last. Its context is the most
            # reliable.
            for token, candidates, odds in reversed(list(zip(*table, strict=True))):
                if token >= 0:
                    row.recycled[token] = dict(zip(candidates, odds, strict=True))


def guess_of(found: Sequence[dict[int, float]], rows: int, device: torch.device) -> Guess:
    """`found` holds the probability of each candidate, for the nodes of all the rows in turn."""
    shape, width = (rows, -1, CANDIDATES + 1), CANDIDATES + 1
    tokens = [[*each, *[0] * width][:width] for each in found]
    chances = [[*each.values(), *[0.0] * width][:width] for each in found]
    return Guess(
        torch.tensor(chances, dtype=torch.float32, device=device).log().view(shape),
        torch.tensor(tokens, device=device).view(shape),
    )
