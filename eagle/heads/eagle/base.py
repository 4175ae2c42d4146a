"""What the EAGLE heads share: one small decoder, which is run once for each level of a draft.

The decoder is autoregressive on states. With f_t the target's features of token t, and e(x) the
embedding of a token, level 0 computes

    s_{t+1} = forward(e(x_{t+1}), project(f_t))

while it attends to the same pairs at all earlier positions. The output layer turns s_{t+1} into a
guess of token t + 2. A deeper level has no features from the target, so it feeds back the head's
own state:

    s_{t+2} = forward(e(x_{t+2}), s_{t+1})

Training and decoding run the same `forward`, and only give it different attention functions.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import last_of, take, to_device
from eagle.core.tree_mask import TreeMask
from eagle.heads.base import HeadDrafter, LevelInputs, PackedHead, scatter_readouts
from eagle.heads.eagle.config import without_rope_scaling
from eagle.heads.eagle.unroll import UnrolledAttention
from eagle.heads.files import Fields
from eagle.nn.cache import CachedAttention, KVCache
from eagle.nn.layer import Attend
from eagle.nn.packing import Causal, Packing


class EagleHead(PackedHead):
    """The base of heads that attend to the text.

    A subclass must define `forward`. Its config must have a `shape`, which gives its layers' sizes.
    """

    drafter_name = "eagle"
    capturable = True
    packs_linear_layers = True
    trains_through_levels: ClassVar[bool]
    """Whether a level's loss sends gradients back through the previous level's state."""

    @abstractmethod
    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        """Read one more token in each draft, and return the new state `[rows, drafts, state_size]`.

        `embeddings` `[rows, drafts, embedding_size]` holds each new token's embedding. `state` is
        the result of `project` at level 0, and otherwise what this method returned one level above.
        `attend` lets each token see the text and its own draft, and gives the tokens' positions.
        """

    def readout(self, state: Tensor) -> Tensor:
        """Turn the result of `forward` into the vectors that the output layer reads."""
        return state

    def inputs_below_root(self, embeddings: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings and the state that `forward` reads at a level after the first.

        The arguments are the drafted tokens' embeddings and the state from the level above. EAGLE
        reads them unchanged. P-EAGLE, which has a `Drafting` of its own, replaces them with masks.
        """
        return embeddings, state

    def run_level(
        self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int, attend: Attend
    ) -> Tensor:
        return self(embeddings, state, attend)

    def level_readout(self, state: Tensor, level: int) -> Tensor:
        return self.readout(state)

    def unroll_along(
        self,
        starts: Tensor,
        inputs_of: Callable[[int], LevelInputs],
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Yield each level's `readout`. As in decoding, a level reads the previous one's state.

        `starts` [rows, columns] is a boolean mask over the positions (columns) of the text. Level 0
        runs at every column, because all drafts attend to its keys. The deeper levels run only for
        the drafts that begin where `starts` is true.
        """
        tokens = inputs_of(0).tokens
        # A row may hold several texts end to end. `causal` knows where each of them lies.
        packing = Packing.of(causal, tokens)
        num_columns = tokens.numel()
        all_columns = torch.arange(num_columns, device="cpu")
        start_columns = starts.flatten().nonzero()[:, 0]

        state = self.project(features.flatten(0, 1)[None])
        attend = UnrolledAttention(packing, all_columns, self.config.shape.windows, tokens.device)

        for level in range(levels):
            columns = attend.columns  # Each draft has reached its start column plus `level`.
            # A draft may run past the end of its text. No loss reads what it guesses there.
            embeddings = inputs_of(level).embeddings.flatten(0, 1)
            level_embeddings = embeddings[None, columns.clamp(max=num_columns - 1)]
            if level > 0:
                level_embeddings, state = self.inputs_below_root(level_embeddings, state)
            # This calls `forward`, with gradient checkpointing if that is turned on.
            state = packing.run(self, level_embeddings, state, attend)
            yield scatter_readouts(self.readout(state)[0], columns, tokens, level)

            if not self.trains_through_levels:
                state = state.detach()
            if level == 0:
                state = state[:, start_columns.to(tokens.device, non_blocking=True)]
            attend = attend.next_level(start_columns)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        """Return a `Drafting` with a key-value cache, which runs `forward` once for each level.

        The cache grows as needed, so `capacity` is not used.
        """
        return EagleDrafting(self, drafter, drafter.new_cache(rows))

    @classmethod
    def changed_fields(cls, fields: Fields, *, rope_scaling: bool = True) -> Fields:
        """Apply `--no-rope-scaling` to the config of a head that is about to be fine-tuned."""
        return fields if rope_scaling else without_rope_scaling(fields)


class EagleDrafting(StaticDrafting):
    """An EAGLE head's state for one batch: a key-value cache, and a state for each frontier node.

    The cache keeps only keys and values that were computed from the target's true features. The
    tree's nodes have only guessed features, so their keys and values go to temporary (scratch)
    slots. An accepted token is run again once its true features are known. Keeping its guessed keys
    and values would not change the output, but would silently lower acceptance by about a tenth.
    """

    cache: KVCache

    def __init__(self, head: EagleHead, drafter: HeadDrafter, cache: KVCache) -> None:
        self._head = head
        self._drafter = drafter
        self.cache = cache

    def advance(self, committed: Committed) -> None:
        """Run the committed tokens into the cache. Each row's last output is its root's state."""
        # A prefix that a prompt shares with an earlier text is restored instead of recomputed.
        num_restored_tokens = self.cache.restore_shared_prefixes(committed)
        uncached = committed.without_first(num_restored_tokens)

        # The cache grows a chunk at a time. `chunk` is a slice of the token axis, and `attend` is
        # the attention function for that chunk.
        chunk_states = []
        for chunk, attend in self.cache.extend(uncached.counts):
            tokens = uncached.next_tokens[:, chunk]
            features = uncached.features[:, chunk]
            chunk_states.append(self._run_level_zero(tokens, features, attend))
        self.start_at(last_of(torch.cat(chunk_states, 1), uncached.counts))

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """Run the accepted tokens, and return the state at each row's index `last` [rows, 1]."""
        rows, num_columns = next_tokens.shape
        mask = TreeMask.causal(rows, num_columns, last.device)
        states = self._run_level_zero(next_tokens, features, self.cache.attention(mask))
        return take(states, last)

    def start_at(self, states: Tensor) -> None:
        self.states = states
        self._depth = 0
        self._mask = TreeMask.empty(len(states), states.device)

    def guess(self) -> Guess:
        return self._drafter.guess(self._head.readout(self.states))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Run the head on the new nodes, each of which attends to the text and its own path."""
        # `below` turns the parents' attention mask into the children's attention mask.
        self._mask = self._drafter.tree_ops.below(self._mask, parents, self._depth)
        embeddings = self._drafter.embed(tokens)
        attend = self.cache.attention(self._mask)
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

    def _run_level_zero(
        self, next_tokens: Tensor, features: Tensor, attend: CachedAttention
    ) -> Tensor:
        """Run the head on the target's true features, and return states [rows, tokens, width]."""
        embeddings = self._drafter.embed(next_tokens)
        return self._head(embeddings, self._head.project(features), attend)
