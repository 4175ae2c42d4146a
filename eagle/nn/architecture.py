"""The sizes and switches of a Llama-style decoder, and their parser for a config.json."""

import hashlib
import inspect
import json
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers

from eagle.errors import EagleError, Unsupported, require
from eagle.nn.rope import RopeTable, rope_table, scaled_rope_of
from eagle.utils.remembering import remembered

# The model types that the layers of this package can run.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# These keys of a config do not change what a model computes.
_BOOKKEEPING_KEYS = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
_REQUIRED_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
)


@dataclass(frozen=True)
class Architecture:
    """The sizes and switches from which a Llama-style decoder is built.

    A head receives its target's `Architecture`, and takes the sizes of its own layers from it. If
    the target is of another family, the sizes describe the Llama-style layer that is most like
    the target's layers. `vocab_size`, `hidden_size` and `layers` are always the target's.
    """

    vocab_size: int
    """The number of tokens that the output layer scores."""
    hidden_size: int
    """The width of the hidden state that passes from layer to layer."""
    intermediate_size: int
    """The width inside a layer's feed-forward network."""
    heads: int
    """The number of query heads in a layer's attention."""
    kv_heads: int
    """The number of key and value heads, each of which serves a group of query heads."""
    head_dim: int
    """The width of one attention head."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None for a layer that attends to the whole text."""
    norm_eps: float
    """The epsilon of the RMS norms."""
    rope: RopeTable
    """The rotary position embedding, and the longest text that it supports."""
    qkv_bias: bool = False
    """Whether the query, key and value projections have a bias."""
    output_bias: bool = False
    """Whether attention's output projection has a bias."""
    mlp_bias: bool = False
    """Whether the projections of the feed-forward network have a bias."""
    qk_norm: bool = False
    """Whether each query head and key head is normalized before it is rotated, as in Qwen3."""
    tied_embeddings: bool = False
    """Whether the output layer shares its weight with the embeddings."""
    embedding_scale: float = 1.0
    """The factor by which a target multiplies its embeddings, as Gemma does."""
    logit_factor: float = 1.0
    """The factor by which a target multiplies its logits, as Granite does."""
    family: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """transformers' config of the target's text model, from which an MTP head builds its layer.

    It is None for a target that runs on our own Llama-style layers, or that is not decoder-only.
    """
    is_gemma4: bool = False
    """Whether a head's layers follow Gemma 4's design. A target never sets this."""
    keys_are_values: bool = False
    """Whether a head's attention takes its values from its key projection, as Gemma 4's can."""

    @property
    def layers(self) -> int:
        """The number of decoder layers."""
        return len(self.windows)


def text_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the language model: `text_config` if there is one, or else `config`."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's `quantization_config`, which is empty for an unquantized model."""
    for fields in (config, text_fields(config)):
        if fields.get("quantization_config"):
            return fields["quantization_config"]
    return {}


def config_digest(fields: dict[str, Any]) -> str:
    """Hash the keys of a config that can change what its model computes."""
    relevant = {key: value for key, value in fields.items() if key not in _BOOKKEEPING_KEYS}
    return hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()[:16]


def parse_architecture(fields: dict[str, Any], source: object) -> Architecture:
    """Read the fields of a config.json, in the layout of transformers 4 or 5.

    Raise `Unsupported` for a valid model that the layers of this package cannot run, and
    `EagleError` for an invalid config. Each message begins with `source`.
    """
    _check_fields(fields, source)
    try:
        # Importing transformers' config classes takes longer than loading a small model does.
        # The result also depends on the code in rope.py, which a user may have edited.
        rope_code = Path(inspect.getfile(scaled_rope_of)).read_bytes()
        key = (transformers.__version__, rope_code, fields)
        completed, scaled_rope = remembered("configs", key, lambda: _read_by_transformers(fields))
        config: Any = SimpleNamespace(**completed)
        head_dim = _head_dim(config)
        rope = rope_table(config, head_dim, scaled_rope)
    except Unsupported as error:
        raise Unsupported(f"{source}: {error}") from None
    except Exception as error:  # transformers' validators have no narrower common base class.
        raise EagleError(f"{source}: {error}") from None
    require(
        config.hidden_act == "silu", f"{source}: only the silu activation is supported", Unsupported
    )

    family = fields["model_type"]
    has_attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_sliding_windows(config),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        qkv_bias=has_attention_bias or family == "qwen2",
        output_bias=has_attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
    )


def _read_by_transformers(fields: dict[str, Any]) -> tuple[dict[str, Any], object]:
    """Have transformers check a config. Return all its fields, and the result of `scaled_rope_of`.

    The fields include the family's defaults, and have the layout of the installed transformers.
    """
    # transformers changes nested values in place, so it is given a copy.
    config = transformers.AutoConfig.for_model(**deepcopy(fields))
    return config.to_dict(), scaled_rope_of(config)


def _check_fields(fields: dict[str, Any], source: object) -> None:
    """Refuse a config of another family, a quantized model, and sizes that are not valid."""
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
    for name in _REQUIRED_SIZES:
        size = fields.get(name)
        require(type(size) is int and size > 0, f"{source}: {name} must be a positive integer")


def _head_dim(config: Any) -> int:
    if getattr(config, "head_dim", None):
        return config.head_dim
    return config.hidden_size // config.num_attention_heads


def _sliding_windows(config: Any) -> tuple[int | None, ...]:
    """Return each layer's sliding window, as transformers applies it.

    A Llama layer never has a window, even if its config names one.
    """
    is_mistral = config.model_type == "mistral"
    # transformers loads a Mistral config that has `layer_types` as a Ministral model. Such a model
    # has a window only in the layers that `layer_types` marks as sliding.
    is_ministral = is_mistral and bool(getattr(config, "layer_types", None))
    if is_ministral or config.model_type in ("qwen2", "qwen3"):
        layer_slides = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        layer_slides = [is_mistral] * config.num_hidden_layers
    return tuple(config.sliding_window if slides else None for slides in layer_slides)
