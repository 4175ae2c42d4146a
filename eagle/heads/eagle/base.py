"""What the EAGLE heads share: attention over earlier states, and one step for every level."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from eagle.backends.cuda.flash import Causal
from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import last_of, take, to_device
from eagle.core.tree_mask import TreeMask
from eagle.heads.base import AnchoredHead, Fields, HeadDrafter, spread
from eagle.heads.eagle.config import without_rope_scaling
from eagle.heads.eagle.unroll import UnrolledAttention
from eagle.nn.cache import CachedAttention, KVCache
from eagle.nn.layer import Attend
from eagle.nn.packing import Packing


class EagleHead(AnchoredHead):
    drafter_name = "eagle"
    capturable = packs_linear_layers = True
    trains_through_levels: ClassVar[bool]  # A deeper level's gradient flows into the level above.

    @abstractmethod
    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        """Predict the next state. `attend` is all that differs between training and decoding."""

    def readout(self, state: Tensor) -> Tensor:
        """Return what the output layer reads."""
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
        packing, device, count = Packing.of(causal, tokens), tokens.device, tokens.numel()
        begun, everywhere = starts.flatten().nonzero()[:, 0], torch.arange(count, device="cpu")
        attend = UnrolledAttention(packing, everywhere, self.config.shape.windows, device)
        embeddings, state = embeddings.flatten(0, 1), self.project(features.flatten(0, 1)[None])
        for level in range(levels):
            # A draft may run past the end of its text. No loss reads what it guesses there.
            read = embeddings[attend.columns.clamp(max=count - 1)]
            state = packing.run(self, read[None], state, attend)
            yield spread(self.readout(state)[0], attend.columns, tokens, level)
            state = state if self.trains_through_levels else state.detach()
            state = state if level else state[:, begun.to(device, non_blocking=True)]
            attend = attend.below(begun)

    @classmethod
    def changed_fields(cls, fields: Fields, *, rope_scaling: bool = True) -> Fields:
        return fields if rope_scaling else without_rope_scaling(fields)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        store = drafter.pages.store()
        cache = KVCache(self.config.shape, rows, store, drafter.like, drafter.attention)
        return EagleDrafting(self, drafter, cache)


class EagleDrafting(StaticDrafting):
    """The cache's prefix is computed only from the target's true features.

    The head's own guesses stay in scratch slots, and are overwritten. Keeping them would leave the
    output right, but would silently cost about a tenth of the acceptance.
    """

    cache: KVCache

    def __init__(self, head: EagleHead, drafter: HeadDrafter, cache: KVCache) -> None:
        self._head, self._drafter, self.cache = head, drafter, cache

    def advance(self, committed: Committed) -> None:
        committed = committed.without_first(self.cache.resume(committed))
        tokens, features = committed.next_tokens, committed.features
        predicted = [
            self._read(tokens[:, columns], features[:, columns], attend)
            for columns, attend in self.cache.extend(committed.counts)
        ]
        self.start_at(last_of(torch.cat(predicted, 1), committed.counts))

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        mask = TreeMask.causal(len(last), next_tokens.shape[1], last.device)
        return take(self._read(next_tokens, features, self.cache.attention(mask)), last)

    def start_at(self, states: Tensor) -> None:
        self.states, self._depth = states, 0
        self._mask = TreeMask.empty(len(states), states.device)

    def guess(self) -> Guess:
        return self._drafter.guess(self._head.readout(self.states))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._mask = self._drafter.tree_ops.below(self._mask, parents, self._depth)
        embeddings, attend = self._drafter.embed(tokens), self.cache.attention(self._mask)
        self.states = self._head(embeddings, take(self.states, parents), attend)
        self._depth += 1

    def join(self, other: Self) -> None:
        self.cache.join(other.cache)
        self.start_at(torch.cat([self.states, other.states]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.cache.keep_rows(rows)
        self.start_at(self.states[to_device(rows, self.states.device)])

    def save(self, row: int) -> object:
        return self.cache.save(row)

    def _read(self, next_tokens: Tensor, features: Tensor, attend: CachedAttention) -> Tensor:
        return self._head(self._drafter.embed(next_tokens), self._head.project(features), attend)
