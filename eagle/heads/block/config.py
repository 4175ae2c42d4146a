"""A block head's config.json, which we store with the keys of the speculators library.

A block head drafts all its levels in one pass over a *block*: the root's token followed by mask
tokens. A *slot* is one place in the block. The *taps* are the target's layers whose input states
the head reads. z-lab is the group that published DFlash.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import StrictInt

from eagle.errors import require
from eagle.heads.config import checked_taps
from eagle.heads.eagle.config import GEMMA4, EagleConfig, parse_eagle_config, parse_windows
from eagle.heads.files import Fields
from eagle.heads.validation import (
    ConfigKeys,
    Factor,
    JsonObject,
    LayerNumbers,
    PositiveInteger,
    Switch,
    must_be,
)
from eagle.nn.architecture import Architecture
from eagle.options import MAX_LEVELS

# The layouts of other projects also read and write these keys. `BlockKeys` describes them.
METHOD_KEY = "speculators_model_type"
LAYER_KEY = "transformer_layer_config"
TAPS_KEY = "aux_hidden_state_layer_ids"

NEUTRAL_SCALES = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}
"""The scale keys that z-lab's layout has and speculators' lacks, each with its no-op value."""

DEFAULT_BLOCK_SIZE = 8
_MIN_NEW_TAPS = 3  # By default, even a one-layer head reads three target layers, as EAGLE-3 does.


@dataclass(frozen=True, kw_only=True)
class BlockConfig(EagleConfig):
    """The sizes of a block head. `shape` holds the sizes of its decoder layers."""

    levels: int
    """The number of tokens that one block drafts."""
    block_size: int
    """The number of slots in a block: one for the root, and the others for mask tokens."""
    taps: tuple[int, ...]
    """The target's layers whose input states the head reads."""
    mask_token_id: int
    """The token whose embedding fills the slots after the root."""
    sample_from_anchor: bool
    """Whether the root's slot drafts the first level. "Anchor" here is another word for root.

    If so, slot i guesses the token that belongs in slot i + 1. If not, each mask's slot guesses the
    token that the mask hides, and the root's slot drafts nothing.
    """
    causal: tuple[bool, ...]
    """For each layer, whether attention within the block is causal."""
    input_embedding_scale: float
    """The factor on the embeddings of the block's tokens."""
    output_multiplier: float
    """The factor on the output layer's logits."""
    final_logit_softcapping: float
    """The bound c in logits = c * tanh(logits / c). With 0, the logits are not capped."""
    own_lm_head: bool
    """Whether the head has its own output layer even though it drafts the whole vocabulary."""
    own_mask_embedding: bool
    """Whether the head stores a vector that replaces the mask token's embedding."""

    @property
    def soft_cap(self) -> float:
        return self.final_logit_softcapping

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        return checked_taps(self.taps, target.layers)


class LayerKeys(ConfigKeys):
    """The key under which speculators' layout nests the description of a head's layers."""

    transformer_layer_config: JsonObject
    """transformers' config of the head's decoder layers."""


class BlockKeys(LayerKeys):
    """The keys of config.json that every block head has. The defaults are DFlash's."""

    aux_hidden_state_layer_ids: LayerNumbers
    """The target's layers whose inputs the head reads. z-lab calls them target_layer_ids."""
    mask_token_id: Annotated[StrictInt, must_be("a token of the vocabulary")]
    """The token whose embedding fills the slots after the root."""
    block_size: PositiveInteger = DEFAULT_BLOCK_SIZE
    """The number of slots in a block, including the root's."""
    sample_from_anchor: Switch = False
    """Whether the root's slot drafts the first level."""
    is_causal: Switch | None = None
    """Whether attention within the block is causal, in every layer.

    Without this key, only layers with a sliding window can be causal.
    """
    sliding_window_non_causal: Switch = False
    """Whether a layer with a sliding window sees the whole block, if is_causal is not given."""
    input_embedding_scale: Factor = 1
    """The factor on the embeddings of the block's tokens."""
    output_multiplier: Factor = 1
    """The factor on the output layer's logits."""
    final_logit_softcapping: Factor = 0
    """The bound to which a tanh squashes the logits. By default they are not capped."""
    own_lm_head: Switch = False
    """Whether the head has its own output layer for the whole vocabulary. Only we use this key."""
    own_mask_embedding: Switch = False
    """Whether the head stores its own embedding of the mask token. Only we use this key."""


def parse_block_config(keys: BlockKeys, fields: Fields, source: object) -> BlockConfig:
    """Return the config that a config.json's `fields` describe, given its checked `keys`."""
    sizes = _parse_layers(keys.transformer_layer_config, fields.get("draft_vocab_size"), source)
    shape = sizes.shape
    # Each mask token's slot drafts one level. With `sample_from_anchor`, the root's slot does too.
    levels = keys.block_size if keys.sample_from_anchor else keys.block_size - 1

    require(
        0 <= keys.mask_token_id < shape.vocab_size,
        f"{source}: mask_token_id must be a token of the vocabulary",
    )
    require(
        fields.get("target_hidden_size") in (None, shape.hidden_size),
        f"{source}: a block head's target_hidden_size must equal its hidden_size",
    )
    require(1 <= levels <= MAX_LEVELS, f"{source}: a block must draft 1 to {MAX_LEVELS} tokens")
    require(
        all(window is None or window >= keys.block_size for window in shape.windows),
        f"{source}: sliding_window must be at least block_size",
    )

    return BlockConfig(
        vocab_size=sizes.vocab_size,
        target_hidden_size=sizes.target_hidden_size,
        draft_vocab_size=sizes.draft_vocab_size,
        shape=shape,
        levels=levels,
        block_size=keys.block_size,
        taps=tuple(keys.aux_hidden_state_layer_ids),
        mask_token_id=keys.mask_token_id,
        sample_from_anchor=keys.sample_from_anchor,
        causal=tuple(_is_layer_causal(keys, window) for window in shape.windows),
        input_embedding_scale=keys.input_embedding_scale,
        output_multiplier=keys.output_multiplier,
        final_logit_softcapping=keys.final_logit_softcapping,
        own_lm_head=keys.own_lm_head,
        own_mask_embedding=keys.own_mask_embedding,
    )


def _parse_layers(layer: Fields, draft_vocab_size: object, source: object) -> EagleConfig:
    """Return the sizes of the head's layers, which are Qwen3's unless the config says Gemma 4."""
    family = GEMMA4 if layer.get("model_type") == GEMMA4 else "qwen3"
    # A block head treats sliding windows and causality differently from an EAGLE head. So the keys
    # for both settings are cleared before `parse_eagle_config` sees them.
    overrides = {
        "model_type": family,
        "layer_types": None,
        "use_sliding_window": False,
        "is_causal": None,
        "draft_vocab_size": draft_vocab_size,
    }
    sizes = parse_eagle_config(layer | overrides, source)
    windows = parse_windows(layer, sizes.shape.layers, source)
    return replace(sizes, shape=replace(sizes.shape, windows=windows))


def _is_layer_causal(keys: BlockKeys, window: int | None) -> bool:
    """Return whether a layer with this sliding window is causal within the block."""
    if keys.is_causal is not None:
        return keys.is_causal
    # Without `is_causal`, z-lab's convention applies: only sliding-window layers are causal.
    return window is not None and not keys.sliding_window_non_causal


def default_taps(num_target_layers: int, num_taps: int) -> list[int]:
    """Return `num_taps` layers spread evenly over the target, by z-lab's default rule."""
    # z-lab numbers a hidden state by the layer that outputs it. We number it by the layer that
    # reads it, so 1 is added at the end.
    if num_taps == 1:
        outputs = [num_target_layers // 2]
    else:
        first = 1
        last = num_target_layers - 3
        outputs = [round(first + i * (last - first) / (num_taps - 1)) for i in range(num_taps)]
    return [layer + 1 for layer in outputs]


def new_taps(target: Architecture, num_layers: int, requested: Sequence[int]) -> list[int]:
    """Return the taps of a new head: those `requested` by --taps, or else the default ones."""
    if requested:
        return list(requested)
    taps = default_taps(target.layers, max(num_layers, _MIN_NEW_TAPS))
    # In a very shallow target, the default taps may repeat or lie outside it.
    return sorted({min(max(tap, 0), target.layers - 1) for tap in taps})
