"""A base for heads without attention. They carry one state from level to level, and no cache."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from eagle.backends.cuda.flash import Causal
from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import describe, take, to_device
from eagle.errors import require
from eagle.heads.base import AnchoredHead, HeadDrafter


class StepHead(AnchoredHead):
    """A subclass defines `forward`. Training, saving, loading and drafting then follow."""

    capturable = True
    reads_tokens: ClassVar[bool] = True  # If not, one guess serves a whole level.

    @abstractmethod
    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        """Return the state [rows, n, width] after reading `tokens` [rows, n].

        `embeddings` are the target's embeddings of the tokens. Levels count from 0.
        """

    def readout(self, state: Tensor, level: int) -> Tensor:
        """Return what the level's output layer reads."""
        return state

    def unroll_from(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        state = self.project(features)
        for level in range(levels):
            state = self(tokens, embeddings, state.roll(1, 1) if level else state, level)
            require(
                isinstance(state, Tensor) and state.shape[:-1] == tokens.shape,
                f"{type(self).__name__}: forward() returned {describe(state)}, but it must return "
                f"[rows, n, width] with rows and n {list(tokens.shape)}",
            )
            yield self.readout(state, level)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        return StepDrafting(self, drafter)


class StepDrafting(StaticDrafting):
    def __init__(self, head: StepHead, drafter: HeadDrafter) -> None:
        self._head, self._drafter, self._level = head, drafter, 0
        self._levels = head.config.levels or math.inf

    def advance(self, committed: Committed) -> None:
        last = to_device(committed.counts, committed.features.device)[:, None] - 1
        self.start_at(self.root_states(committed.next_tokens, committed.features, last))

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        return self._step(take(next_tokens, last), self._head.project(take(features, last)), 0)

    def start_at(self, states: Tensor) -> None:
        self.states, self._level = states, 0

    def guess(self) -> Guess:
        rows, nodes, _ = self.states.shape
        if self._level >= self._levels:  # The tree goes deeper than this head can.
            return Guess(self.states.new_full((rows, nodes, 1), -math.inf, dtype=torch.float32))
        states = self.states if self._head.reads_tokens else self.states[:, :1]
        guess = self._drafter.guess(self._head.readout(states, self._level), self._level)
        return Guess(guess.log_probabilities.expand(-1, nodes, -1), guess.tokens)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._level += 1
        self.states = take(self.states, parents)
        if self._level < self._levels:
            self.states = self._step(tokens, self.states, self._level)

    def join(self, other: Self) -> None:
        self.states = torch.cat([self.states, other.states])

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.states = self.states[to_device(rows, self.states.device)]

    def _step(self, tokens: Tensor, states: Tensor, level: int) -> Tensor:
        return self._head(tokens, self._drafter.embed(tokens), states, level)
