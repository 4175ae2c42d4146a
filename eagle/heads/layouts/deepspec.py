"""Read the DSpark, DFlash and EAGLE-3 heads of DeepSeek's DeepSpec.

A head's config is a copy of the target's, with a few keys added at the top level. Each file holds
its own embeddings and output layer. A head's *taps* are the target's layers that it reads.

DFlash and DSpark draft all their levels in one pass over a *block*: the last emitted token (the
root), followed by mask tokens. DSpark adds two small modules, which correct the logits for the
previous token (`markov_rank`) and predict acceptance (`enable_confidence_head`).

DSpark drafts its first level at the root's place in the block (`sample_from_anchor`). By default,
DFlash drafts only at the mask tokens. But DeepSpec's DFlash is just DSpark without the two modules,
so it drafts at the root's place too.
"""

from eagle.errors import EagleError, require
from eagle.heads.block.config import LAYER_KEY, TAPS_KEY
from eagle.heads.eagle import eagle3
from eagle.heads.eagle.config import GEMMA4
from eagle.heads.files import Fields
from eagle.heads.layouts import blocks, upstream
from eagle.heads.layouts.base import Folder, Layout, taps_from_outputs
from eagle.heads.validation import ConfigKeys, JsonObject, LayerNumbers, PositiveInteger

_ARCHITECTURES = ("Qwen3DSparkModel", "Qwen3Eagle3Model", "Gemma4DSparkModel", "Gemma4Eagle3Model")
_DEFAULT_GLOBAL_HEAD_DIM = 512  # This is the default of Gemma 4's config.
_UNSUPPORTED_GEMMA4_KEYS = (
    "enable_moe_block",
    "hidden_size_per_layer_input",
    "num_kv_shared_layers",
)


class _DeepSpecKeys(ConfigKeys):
    target_layer_ids: LayerNumbers
    """The target's layers whose outputs the head reads."""


class _Gemma4Keys(ConfigKeys):
    hidden_size: PositiveInteger
    """The width of the head's layers."""
    rope_parameters: JsonObject
    """The RoPE of each type of the target's layers."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of a head that DeepSpec saved, or None for any other folder."""
    listed = [name for name in folder.architectures if name in _ARCHITECTURES]
    if not listed or folder.is_ours:
        return None
    architecture = listed[0]

    tapped_layers = _DeepSpecKeys.read(folder.fields, folder.config_name).target_layer_ids
    taps = taps_from_outputs(tapped_layers)
    if architecture.startswith("Gemma4"):
        layer_fields = _gemma4_layer_fields(folder)
    else:
        layer_fields = folder.fields | {"model_type": "qwen3"}

    if architecture.endswith("Eagle3Model"):
        return _read_eagle3(folder, layer_fields, taps)
    return _read_block(folder, layer_fields, taps)


def _read_block(folder: Folder, layer_fields: Fields, taps: list[int]) -> Layout:
    """Read a DFlash or DSpark head.

    `layer_fields` is the folder's config, adjusted to describe the head's decoder layers. Our
    layout keeps those keys in a nested config.
    """
    is_dspark = folder.fields.get("markov_rank") or folder.fields.get("enable_confidence_head")
    kind = "dspark" if is_dspark else "dflash"
    method_keys = {"block_size", "mask_token_id", "final_logit_softcapping"}
    method_keys.update(blocks.keys_of_kind(kind))

    # In DeepSpec, a feature that the config does not mention is off. Our own defaults would turn
    # these three on.
    defaults = {
        "markov_rank": 0,
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
    }
    fields = {key: value for key, value in (defaults | folder.fields).items() if key in method_keys}
    fields[TAPS_KEY] = taps
    fields["sample_from_anchor"] = True
    fields["sliding_window_non_causal"] = True
    fields[LAYER_KEY] = {
        key: value for key, value in layer_fields.items() if key not in method_keys
    }
    if layer_fields["model_type"] == GEMMA4:
        # The file's embeddings are unscaled, and Gemma multiplies them by the square root of their
        # width.
        fields["input_embedding_scale"] = layer_fields["hidden_size"] ** 0.5
    # DeepSpec runs the head with the file's copies of the target's embeddings and output layer.
    return blocks.block_layout(kind, folder, fields, uses_copies=True)


def _read_eagle3(folder: Folder, layer_fields: Fields, taps: list[int]) -> Layout:
    require(
        layer_fields.get("num_hidden_layers") == 1,
        f"{folder.name} has several layers that each read the embeddings, which no head here does",
    )
    fields = layer_fields | {"architectures": ["LlamaForCausalLMEagle3"], eagle3.TAPS_KEY: taps}
    return upstream.eagle3_layout(folder, fields)


def _gemma4_layer_fields(folder: Folder) -> Fields:
    """Return the config of the head's layers, which are like the target's full-attention layers.

    Gemma 4 gives those layers their own head_dim, number of key-value heads and RoPE.
    """
    fields = folder.fields
    unsupported = [key for key in _UNSUPPORTED_GEMMA4_KEYS if fields.get(key)]
    require(
        not unsupported, f"{folder.name} has {', '.join(unsupported)}, which no head here applies"
    )
    rope_by_layer_type = _Gemma4Keys.read(fields, folder.config_name).rope_parameters
    if "full_attention" not in rope_by_layer_type:
        raise EagleError(
            f"{folder.config_name}: rope_parameters must have an entry for full_attention"
        )

    # `per_layer_config` overrides the sizes of some of the target's layers, not of the head's.
    layer_fields = {key: value for key, value in fields.items() if key != "per_layer_config"}
    layer_fields["head_dim"] = _DEFAULT_GLOBAL_HEAD_DIM
    if fields.get("global_head_dim"):
        layer_fields["head_dim"] = fields["global_head_dim"]
    # As in transformers, `num_global_key_value_heads` applies only if the keys and the values share
    # one projection (`attention_k_eq_v`).
    if fields.get("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
        layer_fields["num_key_value_heads"] = fields["num_global_key_value_heads"]
    layer_fields["model_type"] = GEMMA4
    layer_fields["rope_parameters"] = rope_by_layer_type["full_attention"]
    return layer_fields
