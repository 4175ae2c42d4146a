"""Describe any causal language model with the Llama-style sizes from which heads are made."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers

from eagle.errors import EagleError, Unsupported, require, some_of
from eagle.models.files import TargetFiles
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.nn.rope import text_rope

_LIMITS = ("max_position_embeddings", "max_seq_len", "context_length")
_NO_LIMIT = 2**20
_TEXT_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "sliding_window")


def auto_class(family: str) -> Any:
    """A language model inside a multimodal wrapper runs in that wrapper, on text alone."""
    from transformers.models.auto import modeling_auto

    is_wrapped = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_wrapped and family not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def rope_of(config: Any) -> dict[str, Any]:
    """Return the RoPE that a config's full-attention layers apply to text."""
    rope = global_value(config, "rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return text_rope(rope) if rope else {}


def global_value(config: Any, key: str) -> Any:
    """Return a config's value. One that varies by layer, as in Gemma 4, is the first layer's."""
    if key in (getattr(config, "per_layer_attributes", None) or ()):
        config = config.per_layer_config[0]
    return getattr(config, key, None)


def logit_factor(config: Any) -> float:
    """Cohere multiplies its logits, and Granite divides them."""
    return float(
        (global_value(config, "logit_scale") or 1) / (global_value(config, "logits_scaling") or 1)
    )


def output_sizes(layer: Any) -> tuple[int, int]:
    """Return an output layer's tokens and width. A quantized layer's weight has another shape."""
    if hasattr(layer, "out_features"):
        return layer.out_features, layer.in_features
    return layer.weight.shape


def empty_model(files: TargetFiles) -> Any:
    """Return transformers' model for a target, without weights."""
    fields, name = files.config, files.name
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
        config = files.transformers_config()
        with torch.device("meta"):
            model = auto_class(str(family)).from_config(config)
    except Exception as error:  # transformers' validators have no narrower common base class.
        cause = " ".join(str(error).split())[:300]
        raise EagleError(
            f"{name} is not a causal language model of transformers: {cause}"
        ) from None
    _refuse_unread_sizes(files, config)
    return model


def _refuse_unread_sizes(files: TargetFiles, config: Any) -> None:
    """A multimodal config without a `text_config` may silently get a default language model."""
    text_config = config.get_text_config()
    if text_config is config or "text_config" not in config.sub_configs:
        return
    if "text_config" in files.config:
        return
    unread = [
        key
        for key in _TEXT_SIZES
        if key in files.config and files.config[key] != global_value(text_config, key)
    ]
    require(
        not unread,
        f"{files.name}: transformers reads a {config.model_type} model's sizes from text_config, "
        f"which this config.json lacks, so it would ignore the file's {some_of(unread)}",
    )


def lift_huge_step_limits(model: Any) -> None:
    """Read a Mamba2 layer's upper limit as infinite if float32 cannot hold it.

    JSON has no infinity, so Nemotron 3 Ultra's config says 1e308, to which torch cannot clamp.
    """
    for module in model.modules():
        limits = getattr(module, "time_step_limit", None)
        if limits and limits[1] > torch.finfo(torch.float32).max:
            module.time_step_limit = (limits[0], torch.inf)


def shape_of(files: TargetFiles) -> Architecture:
    """A family that the fast decoder knows has one description on both back ends."""
    try:
        return parse_architecture(files.config, files.name)
    except Unsupported:
        return describe(empty_model(files), files.name)


def own_rope(files: TargetFiles) -> dict[str, Any]:
    return rope_of(files.transformers_config().get_text_config())


def describe(model: Any, name: str) -> Architecture:
    config, output_layer = model.config.get_text_config(), model.get_output_embeddings()
    require(
        output_layer is not None and not model.config.is_encoder_decoder,
        f"{name} is not a causal language model",
    )
    vocab, hidden = output_sizes(output_layer)

    def size(key: str, default: int) -> int:
        value = global_value(config, key)
        return value if type(value) is int and value > 0 else default

    heads = next(
        (n for n in range(size("num_attention_heads", 8), 0, -1) if hidden % (2 * n) == 0), 1
    )
    kv_heads = size("num_key_value_heads", heads)
    rope = rope_of(config)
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
    shape = parse_architecture(fields, name)
    with suppress(EagleError):  # If a head cannot have the target's RoPE, it gets the plain one.
        if rope.get("rope_type") not in (None, "proportional"):
            shape = parse_architecture(fields | {"rope_parameters": rope}, name)
    table = model.get_input_embeddings()
    scale = getattr(table, "scalar_embed_scale", None) or getattr(table, "embed_scale", 1)
    scale = hidden**0.5 if isinstance(scale, torch.Tensor) else scale  # It may be on no device.
    return replace(
        shape,
        embedding_scale=float(scale),
        logit_factor=logit_factor(config),
        family=config.to_dict(),
    )
