"""An EAGLE head's config.json in our layout, which extends upstream's
(docs/reference/formats.md).
"""

from dataclasses import dataclass, replace
from typing import Any

from eagle.errors import require
from eagle.heads.base import Fields, HeadConfig, positive_integer
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.nn.rope import text_rope

GEMMA4 = "gemma4_text"
_LAYER_TYPES = ("full_attention", "sliding_attention")
# In other engines these keys change a head's arithmetic, but bring no tensor that would show it.
# Each has the value that changes nothing.
_NEUTRAL = {
    **dict.fromkeys(["logit_scale", "logits_scaling", "embedding_multiplier"], 1),
    **dict.fromkeys(["residual_multiplier", "parallel_draft_step"], 1),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]),
    **dict.fromkeys(["attention_multiplier", "query_pre_attn_scalar", "attention_chunk_size"]),
    **dict.fromkeys(["parallel_drafting", "rope_interleaved", "attention_sink_bias"], False),
    **dict.fromkeys(["attention_value_scale", "partial_rotary_factor"], 1),
    "no_rope_layers": [1],
    "is_causal": True,
}


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    shape: Architecture  # The sizes of the head's own layers.

    @property
    def embedding_size(self) -> int:
        return self.shape.hidden_size

    @property
    def intermediate_size(self) -> int:
        return self.shape.intermediate_size

    @property
    def num_layers(self) -> int:
        return self.shape.layers

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return self.shape.rope.parameters


def layer_fields(
    target: Architecture, intermediate_size: int | None, rope_scaling: bool, layers: int | None
) -> Fields:
    """Describe Llama layers of the target's shape, with the target's RoPE."""
    # Upstream's loader ignores head_dim, so the head's follows from its hidden size.
    require(
        target.hidden_size % (2 * target.heads) == 0,
        f"a head cannot split a hidden size of {target.hidden_size} "
        f"into {target.heads} attention heads of even size",
    )
    fields = llama_fields(target) | {"num_hidden_layers": layers or 1}
    fields["intermediate_size"] = intermediate_size or target.intermediate_size
    return fields if rope_scaling else without_rope_scaling(fields)


def without_rope_scaling(fields: Fields) -> Fields:
    theta = parse_sizes(fields, "the head")["shape"].rope.parameters["rope_theta"]
    return fields | rope_fields({"rope_type": "default", "rope_theta": theta})


def llama_fields(shape: Architecture) -> Fields:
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
    if not any(shape.windows):
        return {}
    kinds = [_LAYER_TYPES[bool(window)] for window in shape.windows]
    return {"layer_types": kinds, "sliding_window": max(filter(None, shape.windows))}


def parse_sizes(fields: Fields, source: object) -> dict[str, Any]:
    """Return the fields of an `EagleConfig`."""
    _refuse_other_arithmetic(fields, source)
    fields = _for_text(fields)
    if fields.get("model_type") == GEMMA4:
        shape = _gemma4_shape(fields, source)
    elif fields.get("model_type") == "llama":  # transformers' own Llama has no sliding window.
        shape = parse_architecture(fields | {"layer_types": None}, source)
        shape = replace(shape, windows=layer_windows(fields, shape.layers, source))
    else:
        shape = parse_architecture(fields, source)
    hidden = fields.get("target_hidden_size") or shape.hidden_size
    vocab = fields.get("draft_vocab_size") or shape.vocab_size
    require(
        type(hidden) is type(vocab) is int and hidden > 0 and 0 < vocab <= shape.vocab_size,
        f"{source}: target_hidden_size and draft_vocab_size must be positive integers, "
        "and draft_vocab_size must be at most vocab_size",
    )
    sizes = {"vocab_size": shape.vocab_size, "target_hidden_size": hidden}
    return sizes | {"draft_vocab_size": vocab, "shape": shape}


def nested_fields(fields: Fields) -> Fields:
    """Return `eagle_config`, where SpecForge and TensorRT's heads keep some of their keys."""
    nested = fields.get("eagle_config")
    return nested if isinstance(nested, dict) else {}


def _for_text(fields: Fields) -> Fields:
    """On text, the sections of a multimodal RoPE all get the same position, as in a plain RoPE."""
    fields = dict(fields)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := fields.get(key), dict) and "mrope" in str(rope):
            fields[key] = text_rope(rope)
    return fields


def _gemma4_shape(fields: Fields, source: object) -> Architecture:
    require(
        fields.get("hidden_activation", "gelu_pytorch_tanh") == "gelu_pytorch_tanh",
        f"{source}: Gemma 4's layers need the hidden_activation gelu_pytorch_tanh",
    )
    plain = {"model_type": "qwen3", "layer_types": None, "use_sliding_window": False}
    shape = parse_architecture(fields | plain, source)
    return replace(shape, is_gemma4=True, keys_are_values=bool(fields.get("attention_k_eq_v")))


def _refuse_other_arithmetic(fields: Fields, source: object) -> None:
    given = fields | nested_fields(fields)
    found = [f"{k}: {given[k]}" for k, v in _NEUTRAL.items() if given.get(k) not in (None, v)]
    require(not found, f"{source} has {', '.join(found)}, which no head here applies")


def layer_windows(fields: Fields, layers: int, source: object) -> tuple[int | None, ...]:
    """As in speculators and vLLM, only `layer_types` turns a window on."""
    kinds = fields.get("layer_types") or ["full_attention"] * layers
    require(
        isinstance(kinds, list)
        and len(kinds) >= layers
        and all(k in _LAYER_TYPES for k in kinds[:layers]),
        f"{source}: layer_types must name {' or '.join(_LAYER_TYPES)} for each layer",
    )
    return tuple(
        positive_integer(fields, "sliding_window", source) if kind == "sliding_attention" else None
        for kind in kinds[:layers]
    )


def rope_fields(rope: dict[str, Any]) -> Fields:
    """Write both of transformers' layouts. A loader that misses its own silently uses defaults."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }
