"""The base of heads without attention, which carry one state from level to level.

With f the features of the last token that the target ran, and x_k the token that a draft reads at
level k, such a head is a recurrence:

    s_0 = forward(x_0, project(f))
    s_k = forward(x_k, s_{k-1})
    logits_k = output_layer(readout(s_k))

No draft reads another's state, so there is no cache, and one definition serves both training and
decoding.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import describe, take, to_device
from eagle.errors import require
from eagle.heads.base import HeadDrafter, LevelInputs, PackedHead
from eagle.nn.layer import Attend
from eagle.nn.packing import Causal


class StepHead(PackedHead):
    """A head without attention, which reads one token at each level and updates a state.

    A subclass builds its layers in `__init__(config)` and defines `forward`. Training, saving,
    loading and drafting then need no more code. Two more methods may be overridden. `project` makes
    the first state from the target's features, and `readout` turns a state into the output layer's
    input. `Head` describes the other options.

    In training, the second axis of each tensor runs over the positions of the text. In decoding, it
    runs over the nodes of one level of the tree. So treat each entry along that axis by itself.
    """

    capturable = True

    @abstractmethod
    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        """Read one more token in each draft, and return the new state `[rows, drafts, width]`.

        `tokens` `[rows, drafts]` are the ids, and `embeddings` `[rows, drafts, hidden]` are the
        target's embeddings of them. At `level` 0, the token is the tree's root, and `state` is the
        result of `project`. At a deeper level, `state` is what this method returned one level
        above. The new state must predict the token that follows `tokens`.
        """

    def readout(self, state: Tensor, level: int) -> Tensor:
        """Turn the result of `forward` into the output layer's input `[rows, drafts, width]`.

        If the head uses the target's output layer, `width` must be `config.target_hidden_size`. By
        default the readout is the state itself.
        """
        return state

    def run_level(
        self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int, attend: Attend
    ) -> Tensor:
        return self(tokens, embeddings, state, level)

    def level_readout(self, state: Tensor, level: int) -> Tensor:
        return self.readout(state, level)

    def unroll_along(
        self,
        starts: Tensor,
        inputs_of: Callable[[int], LevelInputs],
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Run a draft from every position of the text at once, and yield each level's `readout`.

        Other heads use `starts` to skip the drafts that no loss reads. Without attention a draft is
        cheap, so this head runs them all. It has no use for the attention function `causal` either.
        """
        state = self.project(features)
        for level in range(levels):
            if level > 0:
                state = state.roll(1, dims=1)  # Each draft moves on to the next position.
            tokens, embeddings = inputs_of(level)
            state = self(tokens, embeddings, state, level)
            # `tokens` is [rows, n], where n counts the drafts. Each draft must get one vector.
            require(
                isinstance(state, Tensor) and state.shape[:-1] == tokens.shape,
                f"{type(self).__name__}: forward() returned {describe(state)}, but it must return "
                f"[rows, tokens, width], where [rows, tokens] is {list(tokens.shape)}",
            )
            yield self.readout(state, level)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        """Return a `Drafting` that runs `forward` once for each level of the tree."""
        return StepDrafting(self, drafter)


class StepDrafting(StaticDrafting):
    """A step head's state for one batch, which is one vector for each node of the frontier."""

    def __init__(self, head: StepHead, drafter: HeadDrafter) -> None:
        self._head = head
        self._drafter = drafter
        self._level = 0
        self._max_levels = head.config.levels if head.config.levels else math.inf

    def advance(self, committed: Committed) -> None:
        counts = to_device(committed.counts, committed.features.device)
        last_columns = counts[:, None] - 1
        self.start_at(self.root_states(committed.next_tokens, committed.features, last_columns))

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """Run level 0 at each row's position `last`. A `StepHead` needs no earlier positions."""
        roots = take(next_tokens, last)
        first_states = self._head.project(take(features, last))
        return self._step(roots, first_states, level=0)

    def start_at(self, states: Tensor) -> None:
        self.states = states
        self._level = 0

    def guess(self) -> Guess:
        rows, nodes, _ = self.states.shape
        if self._level >= self._max_levels:
            # The tree is deeper than this head can draft, so no token gets any probability.
            return Guess(self.states.new_full((rows, nodes, 1), -math.inf, dtype=torch.float32))

        # If the head ignores tokens, all nodes of a level have one state, and the first will do.
        states = self.states if self._head.reads_tokens else self.states[:, :1]
        guess = self._drafter.guess(self._head.readout(states, self._level), self._level)
        return Guess(guess.log_probabilities.expand(-1, nodes, -1), guess.tokens)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._level += 1
        self.states = take(self.states, parents)
        if self._level < self._max_levels:
            self.states = self._step(tokens, self.states, self._level)

    def join(self, other: Self) -> None:
        self.states = torch.cat([self.states, other.states])

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.states = self.states[to_device(rows, self.states.device)]

    def _step(self, tokens: Tensor, states: Tensor, level: int) -> Tensor:
        return self._head(tokens, self._drafter.embed(tokens), states, level)
