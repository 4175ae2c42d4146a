"""A head's config.json: derived from a target, written, and read as upstream EAGLE reads it."""

from dataclasses import replace
from typing import Any

from eagle._errors import require
from eagle.heads._eagle1 import HeadConfig
from eagle.nn._architecture import Architecture, parse_architecture


def derive_config(target: Architecture, intermediate_size: int | None = None) -> dict[str, Any]:
    """One layer of the target's shape, with the target's RoPE in both config layouts."""
    require(
        target.hidden_size % (2 * target.heads) == 0,
        f"an EAGLE-1 head cannot split a hidden size of {target.hidden_size} "
        f"into {target.heads} even attention heads",
    )
    rope = target.rope.parameters
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": intermediate_size or target.intermediate_size,
        "num_hidden_layers": 1,
        "num_attention_heads": target.heads,
        "num_key_value_heads": target.kv_heads,
        "max_position_embeddings": target.rope.positions,
        "rms_norm_eps": target.norm_eps,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "bias": True,
        "qkv_bias": False,
    }


def parse_config(fields: dict[str, Any], source: object) -> HeadConfig:
    # Upstream builds a Llama layer whatever the model_type, and ignores head_dim.
    shape = parse_architecture({**fields, "model_type": "llama", "head_dim": None}, source)
    qkv_bias = bool(fields.get("qkv_bias", False))
    shape = replace(shape, qkv_bias=qkv_bias, output_bias=False, mlp_bias=False)
    return HeadConfig(shape, fc_bias=bool(fields.get("bias", True)))
