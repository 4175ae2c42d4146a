"""Write EAGLE-1 and EAGLE-3 for upstream EAGLE, llama.cpp, SGLang and vLLM.

These engines skip the config keys that they do not know, so a head would run wrongly with no sign
but low acceptance. Therefore an export refuses every head that its engine cannot represent.

A *trait* is something about a head that an engine may not support. The functions here map each
trait's description, as an error shows it, to whether the head has it. `eagle` as the name of an
engine means upstream EAGLE. A head's *taps* are the target's layers whose hidden states it reads.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from eagle.errors import require
from eagle.heads.eagle.config import EagleConfig, llama_fields, window_fields, without_rope_scaling
from eagle.heads.eagle.eagle3 import (
    NORM_KEYS,
    NUM_DEFAULT_TAPS,
    TAPS_KEY,
    USES_TAPS_KEY,
    Eagle3Config,
    default_taps,
)
from eagle.heads.files import EMBEDDINGS, Fields, HeadFiles
from eagle.heads.layouts.base import (
    EXPORT_KEY,
    Export,
    dtype_name,
    present_traits,
    taps_as_outputs,
)

_UPSTREAM_THETA = 10_000  # Upstream's scaled RoPE uses this base, whatever the config says.
_ENGINE_NAMES = {"eagle": "upstream EAGLE", "sglang": "SGLang", "vllm": "vLLM"}
_UNSUPPORTED_NORMS = {
    "eagle": NORM_KEYS,
    "llama.cpp": ("fc_norm", "norm_output"),
    "sglang": ("norm_before_residual",),
}
_log = logging.getLogger(__name__)


def write_eagle1(head: Export) -> HeadFiles:
    """Convert an EAGLE-1 head for `head.engine`, or refuse it."""
    config = head.files.config
    hidden_size = config.shape.hidden_size
    weights = dict(head.files.weights)

    # vLLM's fc has no bias, so only a bias of zeros can be dropped.
    traits = {}
    if head.engine == "vllm" and "fc.bias" in weights:
        bias = weights.pop("fc.bias")
        traits["a bias in fc (train with --no-fc-bias)"] = bias.any()
    _refuse_unsupported(config, head.engine, traits)
    fields = _layer_fields(head)

    # The engine feeds the head unscaled embeddings. So the scale is folded into the columns of
    # `fc.weight` that read the embedding. A head with its own table never gets the scale.
    has_own_embeddings = EMBEDDINGS in weights
    if head.embedding_scale != 1 and not has_own_embeddings:
        weights["fc.weight"] = weights["fc.weight"].clone()
        weights["fc.weight"][:, :hidden_size] *= head.embedding_scale

    if head.engine == "sglang":
        fields["architectures"] = ["LlamaForCausalLMEagle"]
        # SGLang's fc always has a bias.
        weights.setdefault("fc.bias", weights["fc.weight"].new_zeros(hidden_size))
    fields["bias"] = "fc.bias" in weights
    fields["qkv_bias"] = config.shape.qkv_bias

    # A draft vocabulary is dropped, and the head then chooses among all of the target's tokens.
    if head.files.vocabulary is not None:
        message = "%s has no draft vocabulary for EAGLE-1, so it will draft every token"
        _log.info(message, head.engine)
    config = replace(config, draft_vocab_size=config.vocab_size)
    return HeadFiles(config, fields, weights, vocabulary=None)


def write_eagle3(head: Export) -> HeadFiles:
    """Convert an EAGLE-3 head for `head.engine`, or refuse it."""
    config: Eagle3Config = head.files.config
    if head.target and config.taps == default_taps(head.target):
        config = replace(config, taps=None)
    _refuse_unsupported(config, head.engine, _eagle3_traits(config, head.engine))

    # No `bias` key is written, because each server gives it another meaning in EAGLE-3.
    fields = _layer_fields(head)
    for key in NORM_KEYS:
        fields[key] = getattr(config, key)
    fields["draft_vocab_size"] = config.draft_vocab_size
    if config.target_hidden_size != config.shape.hidden_size:
        fields["target_hidden_size"] = config.target_hidden_size
    if head.engine != "eagle":
        fields["architectures"] = ["LlamaForCausalLMEagle3"]
    if config.target_lm_head and head.engine == "sglang":
        fields["draft_vocab_size"] = None  # SGLang then takes the target's output layer.

    fields |= _tap_fields(config.taps, head.engine)
    fields[EXPORT_KEY] = "eagle-tree"
    return head.files._replace(config=config, fields=fields)


def _tap_fields(taps: tuple[int, ...] | None, engine: str) -> Fields:
    """Return the config keys that give `engine` an EAGLE-3 head's taps. Default taps need none."""
    if taps is None:
        return {}
    if not taps:
        return {"eagle_config": {USES_TAPS_KEY: False}}
    if engine != "sglang":
        return {TAPS_KEY: list(taps), "num_aux_hidden_states": len(taps)}

    # Our tap i is the input of layer i. SGLang calls that state the output of layer i - 1.
    tapped_layers = taps_as_outputs(taps)
    # With a DeepSeek or GLM-4 Lite target, SGLang treats the numbers as layer outputs only if the
    # first is 1. Otherwise it treats them as layer inputs, and reads each state a layer too early.
    if tapped_layers[0] != 1:
        _log.warning("SGLang reads these taps one layer too low on DeepSeek and GLM-4 Lite")
    return {"eagle_config": {USES_TAPS_KEY: True, TAPS_KEY: tapped_layers}}


def _layer_fields(head: Export) -> Fields:
    """Return the keys that describe the head's decoder layers, for EAGLE-1 and EAGLE-3 alike."""
    config: EagleConfig = head.files.config
    fields = llama_fields(config.shape)
    fields["head_dim"] = config.shape.head_dim
    fields["tie_word_embeddings"] = False
    fields["torch_dtype"] = dtype_name(head.files.weights["layers.0.mlp.up_proj.weight"])
    fields |= window_fields(config.shape)
    if head.engine != "eagle":
        return fields

    rope = config.rope_parameters
    if rope["rope_type"] == "dynamic":
        # Upstream ignores the config's rope_theta if RoPE is scaled. Dynamic scaling does nothing
        # within max_position_embeddings, so it can safely be dropped.
        return without_rope_scaling(fields)
    if fields["rope_scaling"]:
        # Upstream accepts exactly these two keys.
        fields["rope_scaling"] = {"type": rope["rope_type"], "factor": float(rope["factor"])}
    return fields


def _eagle3_traits(config: Eagle3Config, engine: str) -> dict[str, object]:
    """Map each EAGLE-3 trait that `engine` does not support to whether this head has it.

    Any true value, such as a soft cap above 0, means that the head has the trait.
    """
    traits = {key: getattr(config, key) for key in _UNSUPPORTED_NORMS.get(engine, ())}
    traits["final_logit_softcapping"] = config.soft_cap
    if engine != "vllm":
        traits["a second EAGLE-3 layer"] = config.shape.layers > 1
    if engine == "eagle":
        hint = "if these are the default, give --base-model-path"
        traits[f"taps other than its default ({hint})"] = bool(config.taps)
        traits["no lm_head of its own"] = config.target_lm_head

    if config.taps is None:
        return traits
    if engine in ("eagle", "llama.cpp"):
        traits["other than three taps"] = len(config.taps) != NUM_DEFAULT_TAPS
    if engine == "sglang":
        # `fc` is the linear layer that fuses the taps. SGLang skips it if its input is already as
        # wide as the head. That is usually the case with a single tap.
        taps_width = len(config.taps) * config.target_hidden_size
        traits["a single tap"] = taps_width == config.shape.hidden_size
    return traits


def _refuse_unsupported(
    config: EagleConfig, engine: str, traits_of_kind: Mapping[str, object]
) -> None:
    """Refuse a head whose layers `engine` cannot run, or that has one of `traits_of_kind`."""
    shape = config.shape
    traits: dict[str, object] = {
        "other layers than Llama's": shape.qk_norm or shape.output_bias or shape.mlp_bias,
        **traits_of_kind,
    }
    if engine != "vllm":
        traits["a sliding window"] = any(shape.windows)
    if engine == "eagle":
        traits |= _upstream_layer_traits(config)
    else:
        traits["qkv_bias"] = shape.qkv_bias

    unsupported = present_traits(traits)
    engine_name = _ENGINE_NAMES.get(engine, engine)
    require(
        not unsupported, f"{engine_name} cannot run a head with {', or with '.join(unsupported)}"
    )


def _upstream_layer_traits(config: EagleConfig) -> dict[str, bool]:
    """Return the traits of a head's attention that upstream EAGLE does not support."""
    shape = config.shape
    rope_type = config.rope_parameters["rope_type"]
    has_other_theta = config.rope_parameters["rope_theta"] != _UPSTREAM_THETA
    return {
        f"linear RoPE scaling and a rope_theta other than {_UPSTREAM_THETA}": (
            rope_type == "linear" and has_other_theta
        ),
        "a head_dim other than hidden_size / num_attention_heads": (
            shape.head_dim * shape.heads != shape.hidden_size
        ),
        f"{rope_type} RoPE scaling (train with --no-rope-scaling)": (
            rope_type not in ("default", "linear", "dynamic")
        ),
    }
