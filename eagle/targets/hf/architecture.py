"""Describe any causal language model with the Llama-style sizes from which heads are made."""

from contextlib import suppress
from typing import Any

import torch
import transformers

from eagle.errors import EagleError, require
from eagle.nn.architecture import Architecture, parse_architecture

_LIMITS = ("max_position_embeddings", "max_seq_len", "context_length")
_NO_LIMIT = 2**20


def auto_class(family: str) -> Any:
    """A language model inside a multimodal wrapper runs in that wrapper, on text alone."""
    from transformers.models.auto import modeling_auto

    is_wrapped = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_wrapped and family not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def text_rope(config: Any) -> dict[str, Any]:
    """Return a config's RoPE. On text, multimodal RoPE equals the ordinary one."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    return {key: value for key, value in rope.items() if key != "type" and "mrope" not in key}


def empty_model(fields: dict[str, Any], name: str) -> Any:
    """Return transformers' model for a config.json, without weights."""
    family = fields.get("model_type")
    require(
        isinstance(family, str) and family in transformers.CONFIG_MAPPING,
        f"{name}: transformers {transformers.__version__} does not know the model type {family!r}, "
        "and a model's own code is never run",
    )
    # transformers would build the decoder alone, which writes nonsense without its encoder.
    require(
        not fields.get("is_encoder_decoder"),
        f"{name} is not a causal language model: it has an encoder and a decoder",
    )
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(**fields)
            return auto_class(str(family)).from_config(config)
    except Exception as error:  # transformers' validators have no narrower common base class.
        cause = " ".join(str(error).split())[:300]
        raise EagleError(
            f"{name} is not a causal language model of transformers: {cause}"
        ) from None


def describe(model: Any, name: str) -> Architecture:
    config, output_layer = model.config.get_text_config(), model.get_output_embeddings()
    require(
        output_layer is not None and not model.config.is_encoder_decoder,
        f"{name} is not a causal language model",
    )
    vocab, hidden = output_layer.weight.shape

    def size(key: str, default: int) -> int:
        value = getattr(config, key, None)
        return value if type(value) is int and value > 0 else default

    heads = next(
        (n for n in range(size("num_attention_heads", 8), 0, -1) if hidden % (2 * n) == 0), 1
    )
    kv_heads = size("num_key_value_heads", heads)
    rope = text_rope(config)
    positions = min(size(key, _NO_LIMIT) for key in _LIMITS)
    if rope.get("rope_type") == "longrope":  # Past this length, all cached keys would change.
        positions = rope.get("original_max_position_embeddings", positions)
    fields = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": size("intermediate_size", 4 * hidden),
        "num_hidden_layers": size("num_hidden_layers", 1),
        "num_attention_heads": heads,
        "num_key_value_heads": heads if heads % kv_heads else kv_heads,
        "max_position_embeddings": positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": rope.get("rope_theta", 1e4)},
    }
    with suppress(EagleError):  # If a head cannot have the target's RoPE, it gets the plain one.
        return parse_architecture(fields | ({"rope_parameters": rope} if rope else {}), name)
    return parse_architecture(fields, name)
