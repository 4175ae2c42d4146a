"""Turn the config.json of a published model into a small checkpoint with random weights.

Only sizes and thresholds change. Every other key stays as its authors wrote it, in their spelling,
because those keys are what a tiny model that transformers saved does not have.
"""

import json
import re
from copy import deepcopy

import torch
import transformers

from tests import support

FOLDER = support.ROOT.parent / "shared" / "data" / "configs"
SUFFIX = "_config.json"
VOCAB_SIZE = 258
# Every window and threshold becomes this. It is beyond the 17 tokens that the probe runs.
THRESHOLD = 24
_FEWEST_LAYERS = 4  # Several families change their kind of layer at every fourth.

# A key that holds a larger number gets this one.
_LIMITS = {
    "vocab_size": VOCAB_SIZE,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "pad_token_id": VOCAB_SIZE - 1,
    "max_position_embeddings": 128,
    "hidden_size": 32,
    "text_hidden_size": 32,
    "out_hidden_size": 32,
    # Feed-forward layers and experts.
    "intermediate_size": 32,
    "intermediate_size_mlp": 48,
    "moe_intermediate_size": 16,
    "moe_latent_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "share_expert_dim": 16,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "top_k_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    # Attention. A head's size is not the hidden size divided by the heads.
    "num_attention_heads": 4,
    "swa_num_attention_heads": 4,
    "num_global_key_value_heads": 1,
    "head_dim": 24,
    "swa_head_dim": 24,
    "attention_head_dim": 24,
    "global_head_dim": 32,
    "v_head_dim": 16,
    "swa_v_head_dim": 16,
    "rotary_dim": 12,
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "o_lora_rank": 8,
    "o_groups": 2,
    "qk_head_dim": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "index_head_dim": 16,
    "index_n_heads": 16,  # With few heads, many keys would tie at a score of zero.
    # Recurrent layers.
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "time_step_rank": 8,
    # Thresholds.
    "sliding_window": THRESHOLD,
    "sliding_window_size": THRESHOLD,
    "attention_chunk_size": THRESHOLD,
    "chunk_size": THRESHOLD,
    "index_topk": THRESHOLD,
    "initial_context_length": THRESHOLD,
    "original_max_position_embeddings": THRESHOLD,
}
# These configs leave a threshold at transformers' default, so it must be added to be shrunk.
_DEFAULT_THRESHOLDS = {
    "llama4_text": {"floor_scale": THRESHOLD},
    "deepseek_v4": {"compress_rate_hca": THRESHOLD},
}
# The vision tower never runs, but its weights are in the checkpoint.
_VISION_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "depth": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_heads": 2,
    "num_position_embeddings": 16,
    "position_embedding_size": 16,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
_LAYER_KEYS = re.compile("layer|pattern|_type|_heads|ratios|conv_kernel|interval|_eq_")
# These keys change nothing in an unquantized model's weights or text.
_DROPPED = ("quantization_config", "transformers_version", "_name_or_path")


def names():
    """Return the models' names, or none if ../shared is absent."""
    return sorted(path.name.removesuffix(SUFFIX) for path in FOLDER.glob(f"*{SUFFIX}"))


def unquantized(name):
    """Return a model's config at its full size."""
    config = json.loads((FOLDER / f"{name}{SUFFIX}").read_text())
    for section in (config, config.get("text_config", {})):
        for key in _DROPPED:
            section.pop(key, None)
    return config


def sizes(config):
    """Return the keys of a config that decide how large its layers and its cache are."""
    text_config = config.get("text_config", config)
    return {
        key: value
        for key, value in (text_config | {"model_type": config["model_type"]}).items()
        if key in _LIMITS or _LAYER_KEYS.search(key)
        if key not in ("pad_token_id", "max_position_embeddings")
    }


def shrunk(config):
    config = deepcopy(config)
    text_config = config.get("text_config", config)
    _keep_first_layers(text_config)
    if "num_key_value_heads" in text_config:
        is_grouped = text_config["num_key_value_heads"] < text_config["num_attention_heads"]
        text_config["num_key_value_heads"] = min(
            text_config["num_key_value_heads"], 2 if is_grouped else 4
        )
    _lower_to_limits(config)
    text_config |= _DEFAULT_THRESHOLDS.get(text_config["model_type"], {})
    if text_config is not config:
        config["vision_config"] = config.get("vision_config", {}) | _VISION_SIZES
    return config


def _keep_first_layers(config):
    """Keep the fewest first layers that include every kind of layer."""
    layers = config.get("num_hidden_layers") or len(config["layers_block_type"])
    # A pattern has an entry for each layer, and perhaps more for the layers of an MTP head.
    patterns = {
        key: value
        for key, value in config.items()
        if (isinstance(value, list) or key == "hybrid_override_pattern") and len(value) >= layers
    }
    first_uses = [pattern.index(kind) for pattern in patterns.values() for kind in pattern[:layers]]
    kept = max(_FEWEST_LAYERS, 1 + max(first_uses, default=0))
    for key, pattern in patterns.items():
        config[key] = pattern[:kept] + pattern[layers:]
    for key in ("num_hidden_layers", "max_window_layers"):
        if key in config:
            config[key] = kept


def _lower_to_limits(section):
    for key, value in section.items():
        if isinstance(value, dict):
            _lower_to_limits(value)
        elif key in _LIMITS and isinstance(value, int):
            section[key] = min(value, _LIMITS[key])


def write_config(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_checkpoint(config, folder):
    """Save random bfloat16 weights under their published names, beside exactly this config."""
    write_config(config, folder)
    model = _auto_class(config).from_config(
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False),
        attn_implementation="eager",
    )
    support.randomize(model)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
        elif name.endswith("tid2eid"):  # DeepSeek-V4 looks up some layers' experts by the token.
            scores = torch.rand(len(buffer), config["n_routed_experts"])
            buffer.copy_(scores.topk(buffer.shape[1]).indices)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    write_config(config, folder)


def reference_model(config, folder):
    """Load the checkpoint as a user of transformers would."""
    changes = {}
    if config.get("time_step_limit") == [0, 1e308]:  # transformers overflows on this infinity.
        changes["time_step_limit"] = (0.0, float("inf"))
    return _auto_class(config).from_pretrained(folder, dtype=torch.float32, **changes)


def _auto_class(config):
    if "text_config" in config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
