"""Write EAGLE-1 and EAGLE-3 for upstream EAGLE, llama.cpp, SGLang and vLLM.

These engines skip the config keys that they do not know, and then only acceptance suffers. So an
export refuses every head that its engine cannot represent.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from eagle.errors import require
from eagle.heads.base import EMBEDDINGS, Fields, HeadFiles
from eagle.heads.eagle.config import EagleConfig, llama_fields, window_fields, without_rope_scaling
from eagle.heads.eagle.eagle3 import NORMS, TAPS_KEY, USES_TAPS, Eagle3Config, default_taps
from eagle.heads.layouts.base import EXPORT_KEY, Export

_UPSTREAM_THETA = 10_000  # Upstream's scaled RoPE uses this base, whatever the config says.
_ENGINE_NAMES = {"eagle": "upstream EAGLE", "sglang": "SGLang", "vllm": "vLLM"}
_UNSUPPORTED_NORMS = {
    "eagle": NORMS,
    "llama.cpp": ("fc_norm", "norm_output"),
    "sglang": ("norm_before_residual",),
}
_log = logging.getLogger(__name__)


def write_eagle1(head: Export) -> HeadFiles:
    files, engine = head.files, head.engine
    config, weights = files.config, dict(files.weights)
    bias = weights.pop("fc.bias", None) if engine == "vllm" else None
    unsupported = {"a bias in fc (train with --no-fc-bias)": bias is not None and bias.any()}
    fields, hidden = _shared_fields(files, engine, unsupported), config.shape.hidden_size
    if head.embedding_scale != 1 and EMBEDDINGS not in weights:
        weights["fc.weight"] = weights["fc.weight"].clone()
        weights["fc.weight"][:, :hidden] *= head.embedding_scale
    if engine == "sglang":  # Its fc always has a bias.
        weights.setdefault("fc.bias", weights["fc.weight"].new_zeros(hidden))
        fields["architectures"] = ["LlamaForCausalLMEagle"]
    fields |= {"bias": "fc.bias" in weights, "qkv_bias": config.shape.qkv_bias}
    if files.vocabulary is not None:
        _log.info("%s has no draft vocabulary for EAGLE-1, so it will draft every token", engine)
    return HeadFiles(replace(config, draft_vocab_size=config.vocab_size), fields, weights, None)


def write_eagle3(head: Export) -> HeadFiles:
    files, engine = head.files, head.engine
    config: Eagle3Config = files.config
    if head.target and config.taps == default_taps(head.target):
        config = replace(config, taps=None)
    # The fields have no `bias` key, because each server gives it another meaning here.
    fields = _shared_fields(files, engine, _unsupported(config, engine))
    fields |= {name: getattr(config, name) for name in (*NORMS, "draft_vocab_size")}
    if config.target_hidden_size != config.shape.hidden_size:
        fields["target_hidden_size"] = config.target_hidden_size
    if engine != "eagle":
        fields["architectures"] = ["LlamaForCausalLMEagle3"]
    if config.target_lm_head and engine == "sglang":  # It then takes the target's layer.
        fields["draft_vocab_size"] = None
    if config.taps == ():
        fields["eagle_config"] = {USES_TAPS: False}
    elif config.taps and engine == "sglang":
        outputs = [layer - 1 for layer in config.taps]
        fields["eagle_config"] = {USES_TAPS: True, TAPS_KEY: outputs}
        if outputs[0] != 1:
            _log.warning("SGLang reads these taps one layer too low on DeepSeek and GLM-4 Lite")
    elif config.taps:
        fields |= {TAPS_KEY: list(config.taps), "num_aux_hidden_states": len(config.taps)}
    return files._replace(config=config, fields=fields | {EXPORT_KEY: "eagle-tree"})


def _unsupported(config: Eagle3Config, engine: str) -> dict[str, object]:
    traits = {name: getattr(config, name) for name in _UNSUPPORTED_NORMS.get(engine, ())}
    traits["final_logit_softcapping"] = config.soft_cap
    traits["a second EAGLE-3 layer"] = engine != "vllm" and config.shape.layers > 1
    if engine == "eagle":
        hint = "if these are the default, give --base-model-path"
        traits[f"taps other than its default ({hint})"] = config.taps
        traits["no lm_head of its own"] = config.target_lm_head
    if engine in ("eagle", "llama.cpp"):
        traits["other than three taps"] = config.taps is not None and len(config.taps) != 3
    if engine == "sglang":  # It skips fc if the features have the width of the head.
        width = len(config.taps or ()) * config.target_hidden_size
        traits["a single tap"] = width == config.shape.hidden_size
    return traits


def _shared_fields(files: HeadFiles, engine: str, unsupported: Mapping[str, object]) -> Fields:
    """Return the fields that both kinds export. Refuse a head with an `unsupported` trait."""
    config: EagleConfig = files.config
    shape, rope = config.shape, config.rope_parameters
    extras = shape.qk_norm or shape.output_bias or shape.mlp_bias
    traits = {"other layers than Llama's": extras, **unsupported}
    traits["a sliding window"] = engine != "vllm" and any(shape.windows)
    if engine == "eagle":
        scaled = rope["rope_type"] not in ("default", "linear", "dynamic")
        traits[f"linear RoPE scaling and a rope_theta other than {_UPSTREAM_THETA}"] = (
            rope["rope_type"] == "linear" and rope["rope_theta"] != _UPSTREAM_THETA
        )
        traits["a head_dim other than hidden_size / num_attention_heads"] = (
            shape.head_dim * shape.heads != shape.hidden_size
        )
        traits[f"{rope['rope_type']} RoPE scaling (train with --no-rope-scaling)"] = scaled
    else:
        traits["qkv_bias"] = shape.qkv_bias
    found = [name for name, present in traits.items() if present]
    name = _ENGINE_NAMES.get(engine, engine)
    require(not found, f"{name} cannot run a head with {', or with '.join(found)}")

    dtype = str(files.weights["layers.0.mlp.up_proj.weight"].dtype).removeprefix("torch.")
    fields = llama_fields(shape)
    fields |= {"head_dim": shape.head_dim, "tie_word_embeddings": False, "torch_dtype": dtype}
    fields |= window_fields(shape)
    if engine == "eagle" and rope["rope_type"] == "dynamic":
        return without_rope_scaling(fields)  # It scales nothing within max_position_embeddings.
    if engine == "eagle" and fields["rope_scaling"]:  # It accepts exactly these two keys.
        fields["rope_scaling"] = {"type": rope["rope_type"], "factor": float(rope["factor"])}
    return fields
