"""What EAGLE-1 and EAGLE-3 share in reading other projects' files, and in writing them.

Other engines skip the config keys that they do not know, and then only acceptance suffers. So an
export refuses every head that its engine cannot represent.
"""

from collections.abc import Collection, Mapping

from eagle.errors import EagleError, require
from eagle.heads.base import Fields, HeadFiles
from eagle.heads.eagle.config import EagleConfig, llama_fields, window_fields, without_rope_scaling

_OUR_PREFIXES = {"midlayer.": "layers.0.", "transformer.": "layers.0.", "fusion_fc.": "fc."}
_OUR_PREFIXES |= {
    f"aux_norm_{name}.": f"fc_norm.{n}." for n, name in enumerate(["low", "mid", "high"])
}
_UPSTREAM_THETA = 10_000  # Upstream's scaled RoPE uses this base, whatever the config says.
_ENGINE_NAMES = {"eagle": "upstream EAGLE", "sglang": "SGLang", "vllm": "vLLM"}


def our_name(name: str) -> str:
    for theirs, ours in _OUR_PREFIXES.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name


def translate_names(stored: Collection[str], source: str) -> dict[str, str]:
    require(
        "model.embed_tokens.weight" not in stored,
        f"{source} is a language model, not a head; give it as --base-model-path",
    )
    names = {our_name(name): name for name in stored}
    require(len(names) == len(stored), f"{source} holds its first layer under two names")
    return names


def speculators_layer(fields: Fields, source: str) -> Fields | None:
    """Return the layer's config if `fields` are in the layout of the speculators library."""
    if "speculators_model_type" not in fields:
        return None
    method, layer = fields["speculators_model_type"], fields.get("transformer_layer_config")
    require(method in ("eagle", "eagle3"), f"{source} is a {method} speculator, not an EAGLE head")
    if not isinstance(layer, dict):
        raise EagleError(f"{source}: transformer_layer_config must be an object")
    return layer


def export_fields(files: HeadFiles, engine: str, unsupported: Mapping[str, object]) -> Fields:
    """Return the fields that both kinds export. Refuse a head with an `unsupported` trait."""
    require(engine not in ("dflash", "speculators"), f"--to {engine} is for block heads")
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
