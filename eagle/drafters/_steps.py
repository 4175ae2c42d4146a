"""Draft with Medusa's heads or an MLP speculator. They read one hidden state, and keep no cache."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from eagle.core._block import last_of, take
from eagle.core._drafter import Committed, Drafter, Drafting, Guess
from eagle.heads._head import StepHead, of_level


class StepDrafter(Drafter):
    joins = True

    def __init__(self, head: StepHead, ids: Tensor | None) -> None:
        """`ids` holds the target id of each logit, where the head has fewer than the target."""
        self.head, self.ids = head, ids
        self.vocabulary = None if ids is None else frozenset(ids.tolist())

    def start(self, rows: int, capacity: int) -> "StepDrafting":
        return StepDrafting(self.head, self.ids)


class StepDrafting(Drafting):
    _states: Tensor  # [rows, nodes, width] the head's, at the frontier

    def __init__(self, head: StepHead, ids: Tensor | None) -> None:
        self._head, self._ids, self._level = head, ids, 0

    def advance(self, committed: Committed) -> None:
        roots = last_of(committed.next_tokens, committed.counts)
        state = self._head.project(last_of(committed.features, committed.counts))
        self._states, self._level = self._head(roots, state, 0), 0

    def guess(self) -> Guess:
        head, level = self._head, self._level
        if level >= head.config.levels:  # another drafter of the tree goes deeper
            return Guess(self._states.new_full((*self._states.shape[:2], 1), -math.inf).float())
        # A head that never sees the tokens has one guess for a whole level.
        states = self._states if head.reads_tokens else self._states[:, :1]
        logits = of_level(head.lm_heads, level)(head.readout(states, level))
        scores = logits.float().log_softmax(-1)
        return Guess(scores.expand(-1, self._states.shape[1], -1), self._ids)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._level += 1
        self._states = take(self._states, parents)
        if self._level < self._head.config.levels:
            self._states = self._head(tokens, self._states, self._level)

    def join(self, other: Self) -> None:
        self._states = torch.cat([self._states, other._states])

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._states = self._states[list(rows)]
