"""DFlash (Chen et al., 2026) drafts every level in one pass over a block of mask tokens.

The target's hidden states at several layers (the *taps*) are fused into one vector for each token
of the text. Every layer of the head makes keys and values from those vectors. These keys and values
are the *context*. The *block* is the root's token x followed by mask tokens. Each place in the
block is a *slot*, and attends to the context:

    c_t = norm(W [tap states of token t])
    h_0, h_1, ... = decoder(e(x), e(mask), e(mask), ...; attending to all c_t)
    logits for the k-th token after the root = output_layer(h_k)

A draft therefore costs one pass however deep it is, but no level knows which tokens were drafted
above it. DFlash 2, DSpark and Domino fix that with a cheap bias on each level's logits, which
depends on the tokens before. They add it by overriding `first_state`, `follow` and `guess`. What
such a head remembers of the tokens above a node is called the node's *path state*.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from eagle.core.drafter import Committed, Drafting, Guess
from eagle.core.static_shapes import StaticDrafting
from eagle.core.tensors import last_of, take, to_device
from eagle.core.tree_mask import TreeMask
from eagle.heads.base import (
    HeadDrafter,
    Layer,
    LevelInputs,
    PackedHead,
    scatter_readouts,
    soft_capped,
)
from eagle.heads.block.attention import AnchoredAttention, CachedBlockAttention
from eagle.heads.block.config import (
    DEFAULT_BLOCK_SIZE,
    LAYER_KEY,
    METHOD_KEY,
    TAPS_KEY,
    BlockConfig,
    BlockKeys,
    new_taps,
    parse_block_config,
)
from eagle.heads.block.layer import BlockLayer
from eagle.heads.config import HeadConfig, checked_draft_vocab_size
from eagle.heads.eagle.config import new_layer_fields
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.files import Fields, Tensors, vocabulary_maps
from eagle.heads.gemma4 import Gemma4BlockLayer
from eagle.nn.architecture import Architecture
from eagle.nn.cache import CachedAttention, KVCache
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend
from eagle.nn.packing import Causal, Packing
from eagle.nn.ranges import KeysAndValues
from eagle.nn.rope import Rope


class PathStep(NamedTuple):
    """The tokens by which the paths of a draft are extended at one level."""

    level: int
    """The level that is guessed after these tokens. At level 0, the tokens are the roots."""
    tokens: Tensor
    """The token ids [rows, nodes]."""
    embeddings: Tensor | None = None
    """Their embeddings [rows, nodes, hidden], if the head sets `reads_path_embeddings`."""


class DFlashHead(PackedHead):
    """The DFlash head, which is also the base of the other block heads."""

    Config: ClassVar[type[HeadConfig]] = BlockConfig
    drafter_name = "dflash"
    feature_weight = None  # The head does not predict hidden states, so it has no loss on them.
    always_trains_output_layers = False  # The output layer is trained only with --train-lm-head.
    packs_linear_layers = True
    capturable = True  # A CUDA graph can replay the head's drafting.
    draws_anchors = True  # Training runs blocks only at some random positions, called anchors.
    reads_prompt_embeddings = False
    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    method: ClassVar[str] = "dflash"
    """The `speculators_model_type` that config.json gives for this kind of head."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of config.json that this kind has and the other block heads lack."""
    reads_path_embeddings: ClassVar[bool] = False
    """Whether `follow` needs `PathStep.embeddings`."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        shape = config.shape
        hidden_size = shape.hidden_size

        self.fc = nn.Linear(len(config.taps) * hidden_size, hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden_size, shape.norm_eps)
        layer_class = Gemma4BlockLayer if shape.is_gemma4 else BlockLayer
        self.layers: Any = nn.ModuleList(layer_class(shape, index) for index in range(shape.layers))
        self.norm = nn.RMSNorm(hidden_size, shape.norm_eps)
        self._rope = Rope(shape.rope)

        self.lm_head: nn.Linear | None = None
        if config.own_lm_head or config.draft_vocab_size < config.vocab_size:
            self.lm_head = nn.Linear(hidden_size, config.draft_vocab_size, bias=False)

        self.mask_embedding: nn.Parameter | None = None
        if config.own_mask_embedding:
            self.mask_embedding = nn.Parameter(torch.zeros(hidden_size))
        # `read_embeddings` replaces these zeros before the head is trained or drafts.
        self._target_mask_embedding = torch.zeros(hidden_size, device="cpu")

    # The pass over a block.

    def read_embeddings(self, embed: Layer) -> None:
        self._target_mask_embedding = embed(torch.tensor(self.config.mask_token_id))

    def context(self, features: Tensor, positions: Tensor) -> list[KeysAndValues]:
        """Return each layer's keys and values for the text's `features` [rows, tokens, width].

        Every layer projects the same fused vectors, so the text never passes through a layer.
        """
        # The features end with the target's last hidden state, which this head does not read.
        tap_states = features[..., : -self.config.target_hidden_size]
        fused = self.hidden_norm(self.fc(tap_states))
        rotation = self._rope.at(positions, fused.dtype, self.ops)
        return [layer.self_attn.keys_and_values(fused, rotation) for layer in self.layers]

    def forward(
        self,
        root_embeddings: Tensor,
        attend: Attend,
        run_layer: Callable[..., Tensor] = operator.call,
    ) -> Tensor:
        """Run a block for each root, and return the slots' states [rows, blocks, slots, hidden].

        `root_embeddings` is [rows, blocks, hidden]. Each layer is called through `run_layer`, so
        that training can recompute its activations in the backward pass.
        """
        rows, num_blocks, _ = root_embeddings.shape
        mask = self._target_mask_embedding if self.mask_embedding is None else self.mask_embedding
        masks = mask.to(root_embeddings).expand(rows, num_blocks, self.config.block_size - 1, -1)
        blocks = torch.cat([root_embeddings[:, :, None], masks], 2)

        hidden = blocks.flatten(1, 2) * self.config.input_embedding_scale
        rotation = self._rope.at(attend.positions, hidden.dtype, self.ops)
        for layer in self.layers:
            hidden = run_layer(layer, hidden, rotation, attend)
        return self.norm(hidden).unflatten(1, (num_blocks, -1))

    def output_layers(self) -> list[nn.Linear]:
        return [] if self.lm_head is None else [self.lm_head]

    # With the next three methods, a subclass adds a bias to the logits that depends on a node's
    # path. DFlash has no such bias, so its path states and bias inputs have a width of 0.

    def first_state(self, blocks: Tensor, roots: Tensor) -> Tensor:
        """Return the path state [rows, blocks, width] that `follow` gets at level 0.

        A path state is what the head remembers of the tokens above a node. `blocks` is the result
        of `forward`, and `roots` [rows, blocks] holds the roots' token ids.
        """
        # Plain DFlash remembers nothing, so its path state has a width of 0.
        return blocks[:, :, 0, :0]

    def follow(self, slot: Tensor, step: PathStep, path_state: Tensor) -> tuple[Tensor, Tensor]:
        """Advance each path by one token, and return the bias's input and the new path state.

        `slot` [rows, nodes or 1, hidden] is the state of the slot that guesses the token after
        `step`. The bias's input is [rows, nodes, rank], and `bias_weight` turns it into logits.
        """
        # Plain DFlash has no bias and remembers nothing, so both results have a width of 0.
        empty_bias_input = path_state
        return empty_bias_input, path_state

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, bias_input: Tensor, ids: Tensor | None
    ) -> Guess:
        """Return the guess after each node of a level, whose tokens are `previous` [rows, nodes].

        All nodes of the level share one `slot` [rows, 1, hidden] and its `logits` [rows, 1, vocab].
        `bias_input` comes from `follow`, and `ids` holds the target id of each logit.
        """
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
        return Guess(log_probabilities.expand(-1, previous.shape[1], -1), ids)

    # Training and drafting.

    def unroll_along(
        self,
        starts: Tensor,
        inputs_of: Callable[[int], LevelInputs],
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Run many blocks in one training pass, and yield the output layer's input for each level.

        The training texts lie end to end, and `starts` [rows, columns] is a boolean mask over them.
        Each true column is an *anchor*, whose token is the root of one block.
        """
        config = self.config
        tokens, embeddings = inputs_of(0)
        packing = Packing.of(causal, tokens)
        token_ids = tokens.flatten()
        anchors_on_cpu = starts.flatten().nonzero()[:, 0]
        anchors = anchors_on_cpu.to(tokens.device, non_blocking=True)
        positions = packing.positions.to(tokens.device, non_blocking=True)

        context = self.context(features.flatten(0, 1)[None], positions[None])
        attend = AnchoredAttention(config, packing, anchors_on_cpu, context)
        root_embeddings = embeddings.flatten(0, 1)[None, anchors]
        # `packing.run` calls a layer, with gradient checkpointing if that is turned on.
        blocks = self(root_embeddings, attend, run_layer=packing.run)  # [1, anchors, slots, hidden]

        path_state = self.first_state(blocks, token_ids[None, anchors])
        # Each of the last `config.levels` slots drafts one level. Depending on the config, either
        # every slot drafts, or every slot except the root's slot.
        slots_by_level = blocks[:, :, -config.levels :].unbind(2)
        for level, slot in enumerate(slots_by_level[:levels]):
            columns = anchors + level
            # A draft may run past the end of its text. No loss reads what it guesses there.
            read_columns = columns.clamp(max=len(token_ids) - 1)
            inputs = inputs_of(level)
            step = PathStep(level, inputs.tokens.flatten()[None, read_columns])
            if self.reads_path_embeddings:
                step = step._replace(embeddings=inputs.embeddings.flatten(0, 1)[None, read_columns])
            bias_input, path_state = self.follow(slot, step, path_state)
            # Training multiplies the first part by the output layer and the second by
            # `bias_weight`, and adds the two products to get the logits.
            readout = torch.cat([slot * config.output_multiplier, bias_input], -1)
            yield scatter_readouts(readout[0], columns, tokens, level)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        return BlockDrafting(self, drafter, drafter.new_cache(rows))

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return the factor on `fc`'s initial weights and on their updates in training.

        The target's channels differ widely in magnitude. Dividing by each channel's root mean
        square lets one learning rate suit them all.
        """
        # The features end with the target's last hidden state, which `fc` does not read.
        tap_states = statistics.features[:, : -self.config.target_hidden_size]
        return {"fc": 1 / channel_rms(tap_states)}

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Initialize as `Head` does, and scale the final norm to the target's last hidden state."""
        super().initialize(statistics, target_lm_head)
        last_state_std = statistics.std[-self.config.target_hidden_size :]
        self.norm.weight.copy_(last_state_std)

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
        layer = new_layer_fields(
            target,
            intermediate_size=intermediate_size,
            rope_scaling=rope_scaling,
            num_layers=num_layers,
        )
        # Those fields describe Llama layers, but a new block head has Qwen3's for any target.
        # Qwen3's config does not derive head_dim from the other sizes, so it is written out.
        del layer["architectures"]
        layer["model_type"] = "qwen3"
        layer["head_dim"] = target.hidden_size // target.heads

        return {
            METHOD_KEY: cls.method,
            LAYER_KEY: layer,
            TAPS_KEY: new_taps(target, layer["num_hidden_layers"], taps),
            "block_size": block_size if block_size else DEFAULT_BLOCK_SIZE,
            # Any token can serve as the mask, because a mask's place in the block sets it apart.
            "mask_token_id": target.vocab_size - 1,
            "draft_vocab_size": checked_draft_vocab_size(target, draft_vocab_size),
        }

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> BlockConfig:
        return parse_block_config(BlockKeys.read(fields, source), fields, source)

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        return weights | vocabulary_maps(vocabulary, config.vocab_size)


class _DraftedBlock(NamedTuple):
    """The output of a round's single forward pass, with one entry for each level of the draft."""

    slots: Tensor
    """The state [rows, levels, hidden] of each level's slot."""
    logits: Tensor
    """Each level's logits [rows, levels, vocab], before any bias."""


class BlockDrafting(StaticDrafting):
    """A block head's state for one batch.

    The cache holds the context of every committed token. The keys and values of the block itself go
    to the cache's temporary (scratch) space, and are never committed. Between rounds, `states`
    holds only each root's token id, as [rows, 1, 1], because the block is not run until a round
    asks for its first guess.
    """

    cache: KVCache
    _level: int
    _block: _DraftedBlock | None
    """This round's block, once it has been run."""
    _tokens: Tensor
    """The tokens [rows, nodes] of the frontier."""
    _path_states: Tensor
    """The path state [rows, nodes, width] of each frontier node, before it has read its token."""
    _next_path_states: Tensor | None
    """The path states that the frontier's children inherit, once `guess` has computed them."""

    def __init__(self, head: DFlashHead, drafter: HeadDrafter, cache: KVCache) -> None:
        self._head = head
        self._drafter = drafter
        self.cache = cache

    def advance(self, committed: Committed) -> None:
        """Add the committed tokens to the context, and note each row's new root."""
        # A prefix that a prompt shares with an earlier text is restored instead of recomputed.
        num_restored_tokens = self.cache.restore_shared_prefixes(committed)
        uncached = committed.without_first(num_restored_tokens)

        # The cache grows a chunk at a time. `chunk` is a slice of the token axis. `attention` knows
        # that chunk's positions, and writes to its place in the cache.
        for chunk, attention in self.cache.extend(uncached.counts):
            self._write_context(uncached.features[:, chunk], attention)

        roots = last_of(uncached.next_tokens, uncached.counts)
        self.start_at(roots[..., None])

    def root_states(self, next_tokens: Tensor, features: Tensor, last: Tensor) -> Tensor:
        """Cache the keys and values of `features`, and return the roots' states [rows, 1, 1].

        For a block head, a root's state is just its token id. `last` [rows, 1] is the index of each
        row's root in `next_tokens`.
        """
        rows, num_columns = next_tokens.shape
        mask = TreeMask.causal(rows, num_columns, last.device)
        self._write_context(features, self.cache.attention(mask))
        return take(next_tokens, last)[..., None]

    def start_at(self, states: Tensor) -> None:
        """Reset the frontier to the roots. `states` [rows, 1, 1] holds their token ids."""
        self.states = states
        self._tokens = states[..., 0]
        self._level = 0
        self._block = None
        self._next_path_states = None

    def scratch(self, expansions: int) -> int:
        """Return the size of a block, which is all the scratch space that any tree needs."""
        return int(self._head.config.block_size)

    def guess(self) -> Guess:
        if self._block is None:
            self._block = self._run_block()
        slots, logits = self._block

        if self._level >= self._head.config.levels:
            # The tree is deeper than the block, so no token gets any probability.
            rows, nodes = self._tokens.shape
            return Guess(slots.new_full((rows, nodes, 1), -torch.inf, dtype=torch.float32))

        slot = slots[:, self._level, None]
        slot_logits = logits[:, self._level, None]
        step = PathStep(self._level, self._tokens)
        if self._head.reads_path_embeddings:
            step = step._replace(embeddings=self._drafter.embed(self._tokens))
        bias_input, self._next_path_states = self._head.follow(slot, step, self._path_states)
        draft_vocab_ids = self._drafter.ids
        return self._head.guess(slot, slot_logits, self._tokens, bias_input, draft_vocab_ids)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        if self._next_path_states is None:
            # `guess` was not called at this level, because another drafter proposed the nodes. It
            # is called now, since it also computes the path states that the children need.
            self.guess()

        # Below the block's last level, `guess` computes no new path states.
        inherited = self._path_states if self._next_path_states is None else self._next_path_states
        self._path_states = inherited.take_along_dim(parents[..., None], 1)
        self._next_path_states = None
        self._tokens = tokens
        self._level += 1

    def join(self, other: Self) -> None:
        self.cache.join(other.cache)
        self.start_at(torch.cat([self.states, other.states]))

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.cache.keep_rows(rows)
        self.start_at(self.states[to_device(rows, self.states.device)])

    def save(self, row: int) -> object:
        return self.cache.save(row)

    def _write_context(self, features: Tensor, attention: CachedAttention) -> None:
        """Compute every layer's keys and values for `features`, and store them in the cache."""
        context = self._head.context(features, attention.positions)
        for layer, (key, value) in enumerate(context):
            attention.write(layer, key, value)

    def _run_block(self) -> _DraftedBlock:
        """Run each row's block, and set the roots' path states."""
        config = self._head.config
        roots = self.states[..., 0]  # For a block head, a root's state is just its token id.
        attend = CachedBlockAttention(config, self.cache)
        blocks = self._head(self._drafter.embed(roots), attend)  # [rows, 1, slots, hidden]
        self._path_states = self._head.first_state(blocks, roots)

        slots = blocks[:, 0, -config.levels :]  # Each of these slots drafts one level.
        output_layer = self._drafter.output_layers[0]
        logits = output_layer(slots) * config.output_multiplier
        return _DraftedBlock(slots, soft_capped(logits, config.soft_cap))
