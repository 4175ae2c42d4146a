"""The description of a model of any family, and the sizes that a head for it gets.

A head's layers are Llama-style, whatever its target is. For a Llama-style target they simply have
the target's sizes. For any other target, `head_architecture` works out the nearest sizes that fit.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from eagle.errors import EagleError
from eagle.nn.architecture import Architecture, parse_architecture

# A head gets these if its target's config does not state them.
_DEFAULT_HEADS = 8
_DEFAULT_EXPANSION = 4  # The feed-forward network is this many times as wide as the hidden state.
_DEFAULT_ROPE_THETA = 1e4


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a model's config and modules say about its text decoder. None means "not stated"."""

    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    """The longest text that the config allows, before any stretching by RoPE."""
    heads: int | None = None
    kv_heads: int | None = None
    intermediate_size: int | None = None
    rope: dict[str, Any] | None = None
    """The RoPE parameters of the full-attention layers.

    They are {} if a causal model's config has none. They are None for an encoder-decoder model.
    """
    embedding_scale: float = 1.0
    """The factor by which the model multiplies its embeddings."""
    logit_factor: float = 1.0
    """The factor by which the model multiplies its logits."""
    config: dict[str, Any] | None = None
    """transformers' config of a causal model's text decoder, as a dict.

    A multi-token prediction (MTP) head builds its layer from this config.
    """


def head_architecture(model: Description, name: str) -> Architecture:
    """Return the Llama-style sizes from which a head for the model called `name` is built.

    The sizes are written as a head's config and then parsed. So transformers validates them now,
    just as it will when the head is loaded.
    """
    config = _head_config(model)
    shape = parse_architecture(config, name)

    # `shape` has unscaled RoPE so far. The model's own RoPE replaces that, with two exceptions. One
    # is a RoPE that `parse_architecture` refuses. The other is Gemma 4's "proportional" type. That
    # type leaves some channels unrotated, whereas a new head rotates all of them.
    if model.rope and model.rope.get("rope_type") not in (None, "proportional"):
        with suppress(EagleError):
            shape = parse_architecture(config | {"rope_parameters": model.rope}, name)
    return replace(
        shape,
        embedding_scale=model.embedding_scale,
        logit_factor=model.logit_factor,
        family=model.config,  # An MTP head builds its layer from the model's own config.
    )


def _head_config(model: Description) -> dict[str, Any]:
    heads = _fitting_heads(model)
    kv_heads = heads
    if model.kv_heads is not None and heads % model.kv_heads == 0:
        kv_heads = model.kv_heads
    intermediate_size = model.intermediate_size
    if intermediate_size is None:
        intermediate_size = _DEFAULT_EXPANSION * model.hidden_size

    config: dict[str, Any] = {
        "model_type": "llama",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": model.max_positions,
    }
    if model.rope is not None:
        theta = model.rope.get("rope_theta", _DEFAULT_ROPE_THETA)
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
    return config


def _fitting_heads(model: Description) -> int:
    """Return the largest number of attention heads that gives each head an even `head_dim`.

    The number divides the hidden size, and is at most the model's own number of heads. `head_dim`
    must be even because RoPE rotates pairs of channels.
    """
    max_heads = _DEFAULT_HEADS if model.heads is None else model.heads
    for heads in range(max_heads, 1, -1):
        if model.hidden_size % (2 * heads) == 0:
            return heads
    return 1
