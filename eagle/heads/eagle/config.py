"""Read and write the keys of config.json that describe a head's decoder layers.

Upstream EAGLE describes a head as if it were a small Llama model, with transformers' keys. Our
layout, which docs/reference/formats.md describes, extends upstream's layout. DFlash and DSpark
heads describe their layers with the same keys.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from eagle.errors import require
from eagle.heads.config import HeadConfig
from eagle.heads.files import Fields
from eagle.heads.validation import (
    EMPTY_MEANS_DEFAULT,
    ConfigKeys,
    OptionalSize,
    PositiveInteger,
    must_be,
)
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.nn.rope import text_rope

GEMMA4 = "gemma4_text"
"""The `model_type` of a head whose layers are Gemma 4's."""

_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"

# In other engines, these keys change what a head computes, and no tensor in the file reveals that.
# No head here implements them. So a config may set each key only to the value given here, which has
# no effect.
_NEUTRAL_VALUES = {
    "logit_scale": 1,
    "logits_scaling": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "parallel_draft_step": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "attention_multiplier": None,
    "query_pre_attn_scalar": None,
    "attention_chunk_size": None,
    "parallel_drafting": False,
    "rope_interleaved": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "partial_rotary_factor": 1,
    "no_rope_layers": [1],
    "is_causal": True,
}


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    """The sizes of a head that has decoder layers."""

    shape: Architecture
    """The sizes and the RoPE of the head's own layers, which may differ from the target's."""

    @property
    def embedding_size(self) -> int:
        """The width of the token embeddings that the head reads. It equals the layers' width."""
        return self.shape.hidden_size

    @property
    def intermediate_size(self) -> int:
        """The inner width of each layer's MLP."""
        return self.shape.intermediate_size

    @property
    def num_layers(self) -> int:
        """The number of the head's decoder layers."""
        return self.shape.layers

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The RoPE of the head's layers, as transformers' `rope_parameters`."""
        return self.shape.rope.parameters


class _SizeKeys(ConfigKeys):
    """The sizes that a head's config has and a Llama model's config lacks."""

    target_hidden_size: OptionalSize = None
    """The width of the target's hidden states. By default it is the head's hidden_size."""
    draft_vocab_size: OptionalSize = None
    """The number of tokens that the head can draft. By default it is vocab_size."""


class _LayerTypeKeys(ConfigKeys):
    layer_types: Annotated[list[Any] | None, must_be("a list"), EMPTY_MEANS_DEFAULT] = None
    """Each layer's kind of attention. By default every layer has full attention."""


class _WindowKeys(ConfigKeys):
    sliding_window: PositiveInteger
    """The number of positions that a layer of the type sliding_attention sees."""


# The functions below read a config.


def parse_eagle_config(fields: Fields, source: object) -> EagleConfig:
    """Check and return the sizes that every head with decoder layers has."""
    _refuse_unimplemented_keys(fields, source)
    shape = _parse_layers(_without_multimodal_rope(fields), source)
    sizes = _SizeKeys.read(fields, source)

    target_hidden_size = sizes.target_hidden_size if sizes.target_hidden_size else shape.hidden_size
    draft_vocab_size = sizes.draft_vocab_size if sizes.draft_vocab_size else shape.vocab_size
    require(
        draft_vocab_size <= shape.vocab_size,
        f"{source}: draft_vocab_size must be at most vocab_size",
    )
    return EagleConfig(
        vocab_size=shape.vocab_size,
        target_hidden_size=target_hidden_size,
        draft_vocab_size=draft_vocab_size,
        shape=shape,
    )


def nested_fields(fields: Fields) -> Fields:
    """Return `eagle_config`, where SpecForge's and TensorRT's heads keep some of their keys."""
    nested = fields.get("eagle_config")
    return nested if isinstance(nested, dict) else {}


def parse_windows(fields: Fields, num_layers: int, source: object) -> tuple[int | None, ...]:
    """Return each layer's sliding window, or None for a layer with full attention.

    As in speculators and vLLM, only `layer_types` turns a window on. `sliding_window` alone does
    nothing.
    """
    layer_types = _LayerTypeKeys.read(fields, source).layer_types
    if layer_types is None:
        return (None,) * num_layers

    # The list may be longer than the head, if it was copied from the target's config.
    layer_types = layer_types[:num_layers]
    are_known = all(kind in (_FULL_ATTENTION, _SLIDING_ATTENTION) for kind in layer_types)
    require(
        are_known and len(layer_types) == num_layers,
        f"{source}: layer_types must name {_FULL_ATTENTION} or {_SLIDING_ATTENTION} for each layer",
    )
    if _SLIDING_ATTENTION not in layer_types:
        return (None,) * num_layers

    window = _WindowKeys.read(fields, source).sliding_window
    return tuple(window if kind == _SLIDING_ATTENTION else None for kind in layer_types)


def _refuse_unimplemented_keys(fields: Fields, source: object) -> None:
    """Refuse a config in which a key of `_NEUTRAL_VALUES` would change what the head computes."""
    all_fields = fields | nested_fields(fields)
    unsupported = []
    for key, neutral_value in _NEUTRAL_VALUES.items():
        value = all_fields.get(key)
        if value is not None and value != neutral_value:
            unsupported.append(f"{key}: {value}")
    require(not unsupported, f"{source} has {', '.join(unsupported)}, which no head here applies")


def _without_multimodal_rope(fields: Fields) -> Fields:
    """Replace a multimodal RoPE (M-RoPE) with the equivalent plain RoPE.

    The two agree on text, where all the axes of a multimodal RoPE have the same position.
    """
    fields = dict(fields)
    for key in ("rope_scaling", "rope_parameters"):
        rope = fields.get(key)
        if isinstance(rope, dict) and "mrope" in str(rope):
            fields[key] = text_rope(rope)
    return fields


def _parse_layers(fields: Fields, source: object) -> Architecture:
    """Return the sizes of the head's layers, according to the family that `model_type` names."""
    if fields.get("model_type") == GEMMA4:
        return _parse_gemma4_layers(fields, source)
    if fields.get("model_type") == "llama":
        # transformers' Llama has no sliding window, so a head's windows are read separately.
        shape = parse_architecture(fields | {"layer_types": None}, source)
        return replace(shape, windows=parse_windows(fields, shape.layers, source))
    return parse_architecture(fields, source)


def _parse_gemma4_layers(fields: Fields, source: object) -> Architecture:
    """Parse Gemma 4's sizes as Qwen3's, whose keys are the same, and then set Gemma 4's flags."""
    require(
        fields.get("hidden_activation", "gelu_pytorch_tanh") == "gelu_pytorch_tanh",
        f"{source}: Gemma 4's layers need the hidden_activation gelu_pytorch_tanh",
    )
    as_qwen3 = {"model_type": "qwen3", "layer_types": None, "use_sliding_window": False}
    shape = parse_architecture(fields | as_qwen3, source)
    return replace(shape, is_gemma4=True, keys_are_values=bool(fields.get("attention_k_eq_v")))


# The functions below write a config.


def new_layer_fields(
    target: Architecture,
    *,
    intermediate_size: int | None = None,
    rope_scaling: bool = True,
    num_layers: int | None = None,
) -> Fields:
    """Return the keys that give a new head Llama layers of the target's sizes and RoPE.

    By default there is one layer, and its MLP is as wide as the target's.
    """
    # Upstream's loader ignores head_dim, so a head's head_dim must follow from its hidden size.
    # It must also be even, because RoPE rotates pairs of channels.
    require(
        target.hidden_size % (2 * target.heads) == 0,
        f"a head cannot split a hidden size of {target.hidden_size} "
        f"into {target.heads} attention heads of even size",
    )
    fields = llama_fields(target)
    fields["num_hidden_layers"] = num_layers if num_layers else 1
    if intermediate_size:
        fields["intermediate_size"] = intermediate_size
    return fields if rope_scaling else without_rope_scaling(fields)


def llama_fields(shape: Architecture) -> Fields:
    """Return transformers' config of a Llama model with the sizes and the RoPE of `shape`."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": shape.rope.positions,
        "rms_norm_eps": shape.norm_eps,
        **rope_fields(shape.rope.parameters),
    }


def window_fields(shape: Architecture) -> Fields:
    """Return the keys that describe the sliding windows of `shape`, if it has any."""
    windows = [window for window in shape.windows if window]
    if not windows:
        return {}
    layer_types = [_SLIDING_ATTENTION if window else _FULL_ATTENTION for window in shape.windows]
    return {"layer_types": layer_types, "sliding_window": max(windows)}


def rope_fields(rope: dict[str, Any]) -> Fields:
    """Return the keys that describe a RoPE, in the layouts of both transformers 4 and 5.

    Both are written because a loader that does not find its own keys silently uses defaults.
    """
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def without_rope_scaling(fields: Fields) -> Fields:
    """Return a head's config with its RoPE scaling removed. The RoPE's base stays the same."""
    theta = parse_eagle_config(fields, "the head").rope_parameters["rope_theta"]
    return fields | rope_fields({"rope_type": "default", "rope_theta": theta})
