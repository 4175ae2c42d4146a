"""The parts that the engine joins. docs/architecture.md shows how they fit."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from eagle.core._block import Block
from eagle.core._sampling import Sampler
from eagle.core._tree import Tree


class Cache(Protocol):
    def commit(self, path: Tensor, counts: Sequence[int]) -> None:
        """Keep the first `counts[row]` nodes of `path` [rows, n] from the last verified block."""

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop every other row. `rows` ascends."""


class Decoder(Protocol):
    """A token's features are the inputs of the layers in `taps`, then its last hidden state."""

    @property
    def device(self) -> torch.device: ...

    @property
    def vocab_size(self) -> int: ...

    def new_cache(self, rows: int, capacity: int) -> Cache: ...

    def prefill(
        self, tokens: Tensor, counts: Sequence[int], cache: Any, taps: Sequence[int]
    ) -> Tensor:
        """Commit right-padded `tokens` [rows, n]; return their features [rows, n, width]."""

    def verify(self, tokens: Tensor, block: Block, cache: Any, taps: Sequence[int]) -> Tensor:
        """Run `tokens` [rows, n] without committing them; return their features."""

    def logits(self, features: Tensor) -> Tensor: ...


class Drafting(Protocol):
    """A drafter's state for one batch. Nothing carries over from one batch to the next."""

    def advance(self, features: Tensor, next_tokens: Tensor, counts: Sequence[int]) -> None:
        """Take in `counts[row]` newly committed tokens, first the prompt's and then each round's.

        Each comes as the target's feature [rows, n, width] and the token after it [rows, n].
        """

    def propose(self, roots: Tensor) -> Tree:
        """Draft from `roots` [rows], the last tokens that `advance` was given."""

    def keep_rows(self, rows: Sequence[int]) -> None: ...


class Drafter(Protocol):
    @property
    def max_nodes(self) -> int:
        """The most nodes that a tree can have, root not counted."""

    @property
    def taps(self) -> Sequence[int]:
        """The target's layers whose inputs it reads."""

    @property
    def vocabulary(self) -> Container[int]:
        """The tokens that it is able to draft."""

    def start(self, rows: int, capacity: int) -> Drafting:
        """Begin a batch whose rows will hold at most `capacity` tokens."""


class Frontier(Protocol):
    """The deepest nodes of a growing tree; at first, the root alone."""

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        """Each node's likeliest next tokens and their log-probabilities: [rows, nodes, count]."""

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Move to the nodes `tokens` [rows, nodes]; `parents` index the present frontier."""


class TreePolicy(Protocol):
    @property
    def nodes(self) -> int:
        """The most nodes that it drafts."""

    @property
    def expansions(self) -> int:
        """The most nodes that it descends to in one tree."""

    def grow(self, roots: Tensor, frontier: Frontier) -> Tree: ...


@dataclass(frozen=True)
class Verdict:
    last: Tensor  # [rows] the deepest accepted node; 0 if every draft was rejected
    next_token: Tensor  # [rows] the target's own token after it
    passed: Tensor  # [rows] drafted nodes that pass on their own, whatever became of their parents


class AcceptRule(Protocol):
    def __call__(
        self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Tensor | None
    ) -> Verdict: ...
