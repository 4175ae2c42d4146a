"""DFlash (Chen et al., 2026): one pass over a block of mask tokens drafts every level.

The other block heads build on this one. They add a term to each level's logits that depends on the
token before it.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from eagle.backends.cuda.flash import Causal
from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import last_of, take, to_device
from eagle.core.tree_mask import TreeMask
from eagle.heads.base import (
    AnchoredHead,
    Fields,
    HeadConfig,
    HeadDrafter,
    Layer,
    Tensors,
    capped,
    spread,
    vocabulary_maps,
)
from eagle.heads.block.attention import AnchoredAttention, CachedBlockAttention
from eagle.heads.block.config import BlockConfig, new_block_fields, parse_block
from eagle.heads.block.layer import BlockLayer
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.gemma4 import Gemma4BlockLayer
from eagle.nn.architecture import Architecture
from eagle.nn.cache import CachedAttention, KVCache
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend
from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues
from eagle.nn.rope import Rope


class DFlashHead(AnchoredHead):
    Config: ClassVar[type[HeadConfig]] = BlockConfig
    drafter_name, feature_weight, always_trains_output_layers = "dflash", None, False
    packs_linear_layers = capturable = draws_anchors = True
    ops = PLAIN_OPS
    method: ClassVar[str] = "dflash"  # Its speculators_model_type.
    own_keys: ClassVar[Fields] = {}  # The config keys that only this kind has, with their defaults.

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        shape, hidden = config.shape, config.shape.hidden_size
        self.fc = nn.Linear(len(config.taps) * hidden, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, shape.norm_eps)
        layer = Gemma4BlockLayer if shape.is_gemma4 else BlockLayer
        self.layers: Any = nn.ModuleList(layer(shape, index) for index in range(shape.layers))
        self.norm = nn.RMSNorm(hidden, shape.norm_eps)
        has_output = config.own_lm_head or config.draft_vocab_size < config.vocab_size
        self.lm_head = nn.Linear(hidden, config.draft_vocab_size, False) if has_output else None
        self.mask_embedding = (
            nn.Parameter(torch.zeros(hidden)) if config.own_mask_embedding else None
        )
        self._rope, self._mask_embedding = Rope(shape.rope), torch.zeros(hidden, device="cpu")

    # The network.

    def read_embeddings(self, embed: Layer) -> None:
        self._mask_embedding = embed(torch.tensor(self.config.mask_token_id))

    def context(self, features: Tensor, positions: Tensor) -> list[KeysAndValues]:
        """Every layer projects the same context, which has no queries and no MLP."""
        fused = self.hidden_norm(self.fc(features[..., : -self.config.target_hidden_size]))
        rotation = self._rope.at(positions, fused.dtype, self.ops)
        return [layer.self_attn.keys_and_values(fused, rotation) for layer in self.layers]

    def forward(self, roots: Tensor, attend: Attend, run: Any = operator.call) -> Tensor:
        """Turn the roots' embeddings [rows, blocks, hidden] into [rows, blocks, slots, hidden]."""
        mask = self._mask_embedding if self.mask_embedding is None else self.mask_embedding
        masks = mask.to(roots).expand(*roots.shape[:2], self.config.block_size - 1, -1)
        hidden = torch.cat([roots[:, :, None], masks], 2).flatten(1, 2)
        hidden = hidden * self.config.input_embedding_scale
        rotation = self._rope.at(attend.positions, hidden.dtype, self.ops)
        for layer in self.layers:
            hidden = run(layer, hidden, rotation, attend)
        return self.norm(hidden).unflatten(1, (roots.shape[1], -1))

    def first_state(self, blocks: Tensor, roots: Tensor) -> Tensor:
        """Return the state [rows, n, width] that `follow` starts from."""
        return blocks[:, :, 0, :0]

    def follow(self, slot: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of `bias_weight` after the tokens `previous`, and the next state."""
        return state, state

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, extra: Tensor, ids: Tensor | None
    ) -> Guess:
        """Guess after each node. The level shares `slot` and its `logits` [rows, 1, width]."""
        scores = logits.log_softmax(-1, dtype=torch.float32)
        return Guess(scores.expand(-1, previous.shape[1], -1), ids)

    def output_layers(self) -> list[nn.Linear]:
        return [self.lm_head] if self.lm_head else []

    def unroll_from(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        config, packing, device = self.config, Packing.of(causal, tokens), tokens.device
        begun, ids = starts.flatten().nonzero()[:, 0], tokens.flatten()
        firsts, positions = (
            each.to(device, non_blocking=True) for each in (begun, packing.positions)
        )
        context = self.context(features.flatten(0, 1)[None], positions[None])
        attend = AnchoredAttention(config, packing, begun, context)
        blocks = self(embeddings.flatten(0, 1)[None, firsts], attend, packing.run)
        state = self.first_state(blocks, ids[None, firsts])
        for level, slot in enumerate(blocks[:, :, -config.levels :].unbind(2)[:levels]):
            previous = ids[None, (firsts + level).clamp(max=len(ids) - 1)]
            extra, state = self.follow(slot, previous, state)
            readout = torch.cat([slot * config.output_multiplier, extra], -1)
            yield spread(readout[0], firsts + level, tokens, level)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        store = drafter.pages.store()
        cache = KVCache(self.config.shape, rows, store, drafter.like, drafter.attention)
        return BlockDrafting(self, drafter, cache)

    # The start of training.

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        return {"fc": 1 / channel_rms(statistics.features[:, : -self.config.target_hidden_size])}

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """The last norm takes a slot to the scale that the target's output layer expects."""
        super().initialize(statistics, target_lm_head)
        self.norm.weight.copy_(statistics.std[-self.config.target_hidden_size :])

    # The config and the files.

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        taps: Sequence[int] = (),
        num_layers: int | None = None,
        block_size: int | None = None,
    ) -> Fields:
        sizes = {"intermediate_size": intermediate_size, "draft_vocab_size": draft_vocab_size}
        sizes |= {"num_layers": num_layers, "block_size": block_size}
        return new_block_fields(cls.method, target, rope_scaling=rope_scaling, taps=taps, **sizes)

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> BlockConfig:
        return BlockConfig(**parse_block(fields, source, from_anchor=False, non_causal=False))

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        return weights | vocabulary_maps(vocabulary, config.vocab_size)


class BlockDrafting(StaticDrafting):
    """The cache holds the context of every committed token. A block's own keys are dropped."""

    cache: KVCache
    _level: int
    _tokens: Tensor  # [rows, nodes] The frontier.
    _state: Tensor  # [rows, nodes, width] What `follow` knows of each node's path.
    _next_state: Tensor | None

    def __init__(self, head: DFlashHead, drafter: HeadDrafter, cache: KVCache) -> None:
        self._head, self._drafter, self.cache = head, drafter, cache

    def advance(self, committed: Committed) -> None:
        committed = committed.without_first(self.cache.resume(committed))
        for columns, attend in self.cache.extend(committed.counts):
            self._read(committed.features[:, columns], attend)
        self.start_at(last_of(committed.next_tokens, committed.counts)[..., None])

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """A root's state is its token."""
        mask = TreeMask.causal(len(last), next_tokens.shape[1], last.device)
        self._read(features, self.cache.attention(mask))
        return take(next_tokens, last)[..., None]

    def start_at(self, states: Tensor) -> None:
        self.states, self._tokens, self._level = states, states[..., 0], 0
        self._drafted: tuple[Tensor, Tensor] | None = None
        self._next_state = None

    def scratch(self, expansions: int) -> int:
        return int(self._head.config.block_size)

    def guess(self) -> Guess:
        head, (slots, logits), level = self._head, self._block(), self._level
        if level >= head.config.levels:  # The tree goes deeper than the block.
            return Guess(slots.new_full((*self._tokens.shape, 1), -torch.inf, dtype=torch.float32))
        slot = slots[:, level, None]
        extra, self._next_state = head.follow(slot, self._tokens, self._state)
        return head.guess(slot, logits[:, level, None], self._tokens, extra, self._drafter.ids)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        if self._next_state is None:  # Another drafter made this level alone.
            self.guess()
        state = self._state if self._next_state is None else self._next_state
        self._state, self._next_state = state.take_along_dim(parents[..., None], 1), None
        self._tokens, self._level = tokens, self._level + 1

    def join(self, other: Self) -> None:
        self.cache.join(other.cache)
        self.start_at(torch.cat([self.states, other.states]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.cache.keep_rows(rows)
        self.start_at(self.states[to_device(rows, self.states.device)])

    def save(self, row: int) -> object:
        return self.cache.save(row)

    def _read(self, features: Tensor, attend: CachedAttention) -> None:
        for layer, (key, value) in enumerate(self._head.context(features, attend.positions)):
            attend.write(layer, key, value)

    def _block(self) -> tuple[Tensor, Tensor]:
        """Run the block once in a round. Return each level's slot and logits."""
        if self._drafted is None:
            head, config, roots = self._head, self._head.config, self.states[..., 0]
            blocks = head(self._drafter.embed(roots), CachedBlockAttention(config, self.cache))
            self._state, slots = (
                head.first_state(blocks, roots),
                blocks[:, 0, -config.levels :],
            )
            logits = self._drafter.output_layers[0](slots) * config.output_multiplier
            self._drafted = slots, capped(logits, config.soft_cap)
        return self._drafted
