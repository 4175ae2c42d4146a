"""The sizes and switches of a Llama-style model, taken from a transformers config."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoConfig

from eagle.errors import EagleError, Unsupported, require
from eagle.nn.rope import RopeTable, rope_table

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# These keys of a config do not change what a model computes.
_BOOKKEEPING = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None.
    norm_eps: float
    rope: RopeTable
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    # A target multiplies its embeddings and its logits by these, as Gemma and Granite do.
    embedding_scale: float = 1.0
    logit_factor: float = 1.0
    # If these sizes stand for another family's, this is that family's config of the text model.
    family: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    # Only a head has these two.
    is_gemma4: bool = False
    keys_are_values: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)


def text_fields(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint keeps its language model's keys under `text_config`."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's `quantization_config`, which is empty for an unquantized model."""
    key = "quantization_config"
    return config.get(key) or text_fields(config).get(key) or {}


def config_digest(fields: dict[str, Any]) -> str:
    kept = {key: value for key, value in fields.items() if key not in _BOOKKEEPING}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:16]


def parse_architecture(fields: dict[str, Any], source: object) -> Architecture:
    """Read a config.json's fields, in the layout of transformers 4 or 5."""
    family = fields.get("model_type")
    require(
        family in FAMILIES,
        f"{source}: model type {family!r} is not among the fast decoder's: {', '.join(FAMILIES)}",
        Unsupported,
    )
    require(
        not fields.get("quantization_config"),
        f"{source} is quantized, and the fast decoder needs float32, float16 or bfloat16",
        Unsupported,
    )
    for name in (*_SIZES, "num_hidden_layers"):
        size = fields.get(name)
        require(type(size) is int and size > 0, f"{source}: {name} must be a positive integer")
    try:
        config: Any = AutoConfig.for_model(**fields)
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        rope = rope_table(config, head_dim)
    except Exception as error:  # transformers' validators have no narrower common base class.
        kind = Unsupported if isinstance(error, Unsupported) else EagleError
        raise kind(f"{source}: {error}") from None
    require(
        config.hidden_act == "silu", f"{source}: only the silu activation is supported", Unsupported
    )
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    """A Llama layer never slides, whatever its config holds."""
    # transformers loads a Mistral config that lists its layers as a Ministral, which follows it.
    is_ministral = config.model_type == "mistral" and getattr(config, "layer_types", None)
    if is_ministral or config.model_type in ("qwen2", "qwen3"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type == "mistral"] * config.num_hidden_layers
    return tuple(config.sliding_window if slides else None for slides in sliding)
