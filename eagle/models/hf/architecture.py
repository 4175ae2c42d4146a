"""Build a causal language model without its weights, and describe it."""

from typing import Any

import torch
import transformers

from eagle.errors import EagleError, Unsupported, require, some_of
from eagle.models.description import Description
from eagle.models.files import TargetFiles
from eagle.models.hf.unsharded import unsharded
from eagle.nn.architecture import Architecture, parse_architecture
from eagle.nn.rope import text_rope

# Each family spells the limit on a text's length in one of these ways.
_LENGTH_LIMITS = ("max_position_embeddings", "max_seq_len", "context_length")
_NO_LIMIT = 2**20
# A multimodal config keeps these keys in its `text_config`.
_TEXT_MODEL_SIZE_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "sliding_window")
# An error from transformers is cut to this many characters, because it may list every known model
# type.
_MAX_CAUSE_LENGTH = 300


def auto_class(files: TargetFiles) -> Any:
    """Return the `AutoModelFor...` class that loads a causal target.

    A vision-language model is loaded with the wrapper that holds its vision encoder.
    """
    from transformers.models.auto import modeling_auto

    family = files.config["model_type"]
    is_wrapped = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    has_causal_class = family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if is_wrapped and (not has_causal_class or _is_qwen3_5_with_vision(files)):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _is_qwen3_5_with_vision(files: TargetFiles) -> bool:
    """Say whether a target is a Qwen3.5 that has all it needs for images.

    `AutoModelForCausalLM` would load only its text model. That is right for a checkpoint without a
    vision encoder, and for an adapter that was trained on the text model, whose names differ.
    """
    is_qwen3_5 = files.config["model_type"] in ("qwen3_5", "qwen3_5_moe")
    # A model object must keep its own class, whose names its updates will have.
    needs_processor = files.processor_folder is None and files.weights_in_memory is None
    if not is_qwen3_5 or files.is_partial or needs_processor:
        return False
    if files.lora and not any("language_model." in name for name in files.lora.changed):
        return False
    return any("visual." in name for name in files.checkpoint.shapes)


def empty_model(files: TargetFiles) -> Any:
    """Return transformers' model for a causal target, on the meta device, without weights."""
    name = files.name
    family = files.config.get("model_type")
    require(
        isinstance(family, str) and family in transformers.CONFIG_MAPPING,
        f"{name}: transformers {transformers.__version__} does not know the model type {family!r}, "
        "and a model's own code is never run",
    )
    # transformers would build the decoder alone, which writes nonsense without its encoder.
    require(
        not files.config.get("is_encoder_decoder"),
        f"{name} is not a causal language model: it has an encoder and a decoder",
    )

    try:
        config = files.transformers_config()
        with torch.device("meta"), unsharded():
            model = auto_class(files).from_config(config)
    except Exception as error:  # transformers' validators have no narrower common base class.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise EagleError(
            f"{name} is not a causal language model of transformers: {cause}"
        ) from None
    _refuse_ignored_sizes(files, config)
    return model


def _refuse_ignored_sizes(files: TargetFiles, config: Any) -> None:
    """Refuse a multimodal config.json whose sizes transformers would replace with its defaults.

    That happens without any error if the file has its sizes at the top, and no `text_config`.
    """
    text_config = config.get_text_config()
    expects_text_config = text_config is not config and "text_config" in config.sub_configs
    if not expects_text_config or "text_config" in files.config:
        return
    ignored = [
        key
        for key in _TEXT_MODEL_SIZE_KEYS
        if key in files.config and files.config[key] != config_value(text_config, key)
    ]
    require(
        not ignored,
        f"{files.name}: transformers reads a {config.model_type} model's sizes from text_config, "
        f"which this config.json lacks, so it would ignore the file's {some_of(ignored)}",
    )


def describe_files(files: TargetFiles) -> Description | Architecture:
    """Return a causal target's `Architecture` if it is Llama-style, and else its `Description`.

    The result does not depend on `--backend`.
    """
    try:
        return parse_architecture(files.plain_config, files.name)
    except Unsupported:
        return describe(empty_model(files), files.name)


def describe(model: Any, name: str) -> Description:
    """Describe a causal model of transformers, which need not have weights."""
    config = model.config.get_text_config()
    output_layer = model.get_output_embeddings()
    require(
        output_layer is not None and not model.config.is_encoder_decoder,
        f"{name} is not a causal language model",
    )
    vocab_size, hidden_size = output_sizes(output_layer)
    layers = _stated_size(config, "num_hidden_layers")
    return Description(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=1 if layers is None else layers,
        max_positions=_max_positions(config),
        heads=_stated_size(config, "num_attention_heads"),
        kv_heads=_stated_size(config, "num_key_value_heads"),
        intermediate_size=_stated_size(config, "intermediate_size"),
        rope=_rope_of(config),
        embedding_scale=_embedding_scale(model.get_input_embeddings(), hidden_size),
        logit_factor=logit_factor(config),
        config=config.to_dict(),
    )


def stated_rope(files: TargetFiles) -> dict[str, Any]:
    """Return the RoPE that a target's config states for text, which is empty if it states none."""
    return _rope_of(files.transformers_config().get_text_config())


def config_value(config: Any, key: str) -> Any:
    """Return a config's value for `key`, or None if it has none.

    If the value varies by layer, as in Gemma 4, return layer 0's value.
    """
    per_layer_keys = getattr(config, "per_layer_attributes", None)
    if per_layer_keys and key in per_layer_keys:
        config = config.per_layer_config[0]
    return getattr(config, key, None)


def logit_factor(config: Any) -> float:
    """Return the factor on a model's logits. Cohere multiplies them, and Granite divides them."""
    multiplier = config_value(config, "logit_scale")
    divisor = config_value(config, "logits_scaling")
    return float((multiplier or 1) / (divisor or 1))


def output_sizes(layer: Any) -> tuple[int, int]:
    """Return the number of tokens that an output layer scores, and the width of its input."""
    if hasattr(layer, "out_features"):  # A quantized layer's weight would have another shape.
        return layer.out_features, layer.in_features
    return layer.weight.shape


def _stated_size(config: Any, key: str) -> int | None:
    """Return a config's value if it is a positive integer, and otherwise None."""
    value = config_value(config, key)
    return value if type(value) is int and value > 0 else None


def _rope_of(config: Any) -> dict[str, Any]:
    """Return the RoPE that a config's full-attention layers apply to text."""
    rope = config_value(config, "rope_parameters")
    if not rope:
        return {}
    if rope.get("full_attention"):  # Some configs have a RoPE for each type of layer.
        rope = rope["full_attention"]
    return text_rope(rope)


def _max_positions(config: Any) -> int:
    """Return the longest text that a config allows."""
    limits = [_stated_size(config, key) for key in _LENGTH_LIMITS]
    max_positions = min(_NO_LIMIT if limit is None else limit for limit in limits)

    # LongRoPE switches to other frequencies past its original length, which would invalidate every
    # cached key. So the text is limited to that length.
    rope = _rope_of(config)
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings", max_positions)
    return max_positions


def _embedding_scale(table: Any, hidden_size: int) -> float:
    """Return the factor by which an embedding module multiplies the vectors that it looks up."""
    scale = getattr(table, "scalar_embed_scale", None)
    if not scale:
        scale = getattr(table, "embed_scale", 1)
    # The scale may be a tensor on the meta device, whose value cannot be read. Every family that
    # keeps it in a tensor uses the square root of the hidden size.
    if isinstance(scale, torch.Tensor):
        return hidden_size**0.5
    return float(scale)
