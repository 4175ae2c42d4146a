"""Draft with an EAGLE head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from eagle.core._block import Block, take
from eagle.core._protocols import TreePolicy
from eagle.core._tree import Tree
from eagle.heads._head import Head
from eagle.nn._cache import KVCache


@dataclass(frozen=True)
class DraftModel:
    """A head with the embeddings before it and the output layer after it."""

    head: Head
    taps: tuple[int, ...]
    embed: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]
    vocabulary: Tensor  # the target id of each logit
    dtype: torch.dtype


@dataclass(frozen=True)
class EagleDrafter:
    model: DraftModel
    policy: TreePolicy

    @property
    def max_nodes(self) -> int:
        return self.policy.nodes

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps

    @cached_property
    def vocabulary(self) -> frozenset[int]:
        return frozenset(self.model.vocabulary.tolist())

    def start(self, rows: int, capacity: int) -> "EagleDrafting":
        # Advancing is padded to the longest accepted path; growing needs a slot per expansion.
        scratch = max(self.policy.nodes + 1, self.policy.expansions)
        like = self.model.vocabulary.new_empty(0, dtype=self.model.dtype)
        cache = KVCache(self.model.head.config.shape, rows, capacity + scratch, like)
        return EagleDrafting(self.model, self.policy, cache)


class EagleDrafting:
    """The cache's prefix only ever sees the target's true features.

    The head's guesses stay in scratch slots and are overwritten. Keeping them would leave the
    output right and quietly cost a tenth of the acceptance.
    """

    _predicted: Tensor  # [rows, 1, hidden] the head's state at the root

    def __init__(self, model: DraftModel, policy: TreePolicy, cache: KVCache) -> None:
        self._model, self._policy, self._cache = model, policy, cache

    def advance(self, features: Tensor, next_tokens: Tensor, counts: Sequence[int]) -> None:
        head, embed = self._model.head, self._model.embed
        predicted = [
            head(embed(next_tokens[:, columns]), head.project(features[:, columns]), attend)
            for columns, attend in self._cache.extend(counts)
        ]
        self._predicted = take(torch.cat(predicted, 1), next_tokens.new_tensor(counts)[:, None] - 1)

    def propose(self, roots: Tensor) -> Tree:
        return self._policy.grow(roots, _Frontier(self._model, self._cache, self._predicted))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self._cache.keep_rows(rows)
        self._predicted = self._predicted[list(rows)]


class _Frontier:
    def __init__(self, model: DraftModel, cache: KVCache, predicted: Tensor) -> None:
        self._model, self._cache = model, cache
        self._states = predicted  # [rows, nodes, hidden]
        self._depth = 0
        rows = len(predicted)  # the root is in the head's prefix, so no scratch slot is in use yet
        self._block = Block(
            predicted.new_empty(rows, 0, dtype=torch.long),
            predicted.new_empty(rows, 1, 0, dtype=torch.bool),
        )

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        logits = self._model.logits(self._model.head.readout(self._states))
        # An overflow in the head may cost acceptance, but must not break the tree's ordering.
        best = logits.float().nan_to_num_().log_softmax(-1).topk(count)
        return self._model.vocabulary[best.indices], best.values

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        rows, nodes = tokens.shape
        itself = torch.eye(nodes, dtype=torch.bool, device=tokens.device).expand(rows, -1, -1)
        self._block = Block(
            torch.cat([self._block.depths, torch.full_like(tokens, self._depth)], 1),
            torch.cat([take(self._block.visible, parents), itself], 2),
        )
        self._states = self._model.head(
            self._model.embed(tokens),
            take(self._states, parents),
            self._cache.attention(self._block),
        )
        self._depth += 1
