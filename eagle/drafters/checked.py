"""Check a plug-in drafter's guesses, so that a mistake is reported at its cause."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from eagle import registry
from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.errors import require


class CheckedDrafter(Drafter):
    def __init__(self, name: str, drafter: Drafter, vocab_size: int, device: torch.device) -> None:
        self.name, self.vocab_size, self.device, self._drafter = name, vocab_size, device, drafter
        self.taps, self.vocabulary = drafter.taps, drafter.vocabulary
        self.key_value_width = drafter.key_value_width
        self.abstains, self.joins = drafter.abstains, drafter.joins
        self.noise_share = drafter.noise_share

    def start(self, rows: int, capacity: int) -> Drafting:
        drafting = self._drafter.start(rows, capacity)
        needed = ["advance", "guess", "descend", "keep_rows"]
        if self.joins:
            needed.append("join")
        registry.check_methods(f"{self.name}: the result of start()", drafting, Drafting, needed)
        return _CheckedDrafting(self, drafting)


class _CheckedDrafting(Drafting):
    def __init__(self, drafter: CheckedDrafter, drafting: Drafting) -> None:
        self._drafter, self._drafting = drafter, drafting

    def advance(self, committed: Committed) -> None:
        self._frontier = [len(committed.counts), 1]
        self._drafting.advance(committed)

    def guess(self) -> Guess:
        guess, vocab, device = (
            self._drafting.guess(),
            self._drafter.vocab_size,
            self._drafter.device,
        )
        label = f"{self._drafter.name}: guess()"
        require(isinstance(guess, Guess), f"{label} must return a Guess")
        scores, tokens = guess.log_probabilities, guess.tokens
        require(
            scores.dim() == 3 and [*scores.shape[:2]] == self._frontier and scores.shape[2],
            f"{label}: log_probabilities is {[*scores.shape]}, not [rows, nodes, k] with "
            f"rows and nodes {self._frontier}",
        )
        require(
            not (scores > 1e-3).any(), f"{label}: log_probabilities is above 0; use log_softmax"
        )
        if tokens is None:
            require(scores.shape[2] <= vocab, f"{label} scores more than {vocab} tokens")
        else:
            require(
                tokens.shape in (scores.shape, scores.shape[2:])
                and ((tokens >= 0) & (tokens < vocab)).all(),
                f"{label}: tokens must be [k] or [rows, nodes, k], and from 0 to {vocab - 1}",
            )
            tokens = tokens.to(device, torch.long)
        return Guess(scores.to(device, torch.float32), tokens)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._frontier = [*tokens.shape]
        self._drafting.descend(parents, tokens)

    def join(self, other: Self) -> None:
        self._frontier = [self._frontier[0] + other._frontier[0], 1]
        self._drafting.join(other._drafting)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._frontier = [len(rows), 1]
        self._drafting.keep_rows(rows)

    def save(self, row: int) -> object:
        return self._drafting.save(row) if isinstance(self._drafting, Drafting) else None
