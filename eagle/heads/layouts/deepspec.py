"""Read the DSpark, DFlash and EAGLE-3 heads of DeepSeek's DeepSpec.

A config is the target's own with a few flat keys added. Each file holds its own embeddings and
output layer. A DFlash head is a DSpark head without the two small heads, so its root's slot drafts.
"""

from eagle.errors import require
from eagle.heads.base import Fields, positive_integer
from eagle.heads.block.config import LAYER, TAPS
from eagle.heads.eagle.config import GEMMA4
from eagle.heads.eagle.eagle3 import TAPS_KEY
from eagle.heads.layouts import blocks, upstream
from eagle.heads.layouts.base import Folder, Layout, layer_inputs

_GLOBAL_HEAD_DIM = 512  # This is transformers' default for Gemma 4.


def read(folder: Folder) -> Layout | None:
    readers = {
        "Qwen3DSparkModel": (_block, _qwen3_layer),
        "Qwen3Eagle3Model": (_eagle3, _qwen3_layer),
        "Gemma4DSparkModel": (_block, _gemma4_layer),
        "Gemma4Eagle3Model": (_eagle3, _gemma4_layer),
    }
    for name in readers.keys() & folder.architectures if not folder.is_ours else ():
        read_head, read_layer = readers[name]
        taps = layer_inputs(folder.fields.get("target_layer_ids"), folder.name)
        return read_head(folder, read_layer(folder), taps)
    return None


def _block(folder: Folder, layer: Fields, taps: list[int]) -> Layout:
    given = folder.fields
    is_dspark = given.get("markov_rank") or given.get("enable_confidence_head")
    kind = "dspark" if is_dspark else "dflash"
    absent = {
        "markov_rank": 0,
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
    }
    keys = {"block_size", "mask_token_id", "final_logit_softcapping", *blocks.own_keys(kind)}
    fields = {key: value for key, value in (absent | given).items() if key in keys}
    fields |= {TAPS: taps, "sample_from_anchor": True, "sliding_window_non_causal": True}
    fields[LAYER] = {key: value for key, value in layer.items() if key not in keys}
    if layer["model_type"] == GEMMA4:
        fields["input_embedding_scale"] = positive_integer(given, "hidden_size", folder.name) ** 0.5
    return blocks.block_layout(kind, folder, fields, uses_copies=True)


def _eagle3(folder: Folder, layer: Fields, taps: list[int]) -> Layout:
    require(
        layer.get("num_hidden_layers") == 1,
        f"{folder.name} has several layers that each read the embeddings, which no head here does",
    )
    own = {"architectures": ["LlamaForCausalLMEagle3"], TAPS_KEY: taps}
    return upstream.eagle3(folder, layer | own)


def _qwen3_layer(folder: Folder) -> Fields:
    return folder.fields | {"model_type": "qwen3"}


def _gemma4_layer(folder: Folder) -> Fields:
    """Every layer has the sizes and the RoPE of the target's full-attention layers."""
    given = folder.fields
    others = "enable_moe_block", "hidden_size_per_layer_input", "num_kv_shared_layers"
    found = [key for key in others if given.get(key)]
    require(not found, f"{folder.name} has {', '.join(found)}, which no head here applies")
    sizes = {"head_dim": given.get("global_head_dim") or _GLOBAL_HEAD_DIM}
    if given.get("attention_k_eq_v") and given.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = given["num_global_key_value_heads"]
    rope = given.get("rope_parameters")
    require(
        isinstance(rope, dict) and "full_attention" in rope,
        f"{folder.name}: rope_parameters must have an entry for full_attention",
    )
    kept = {key: value for key, value in given.items() if key != "per_layer_config"}
    own = {"model_type": GEMMA4, "rope_parameters": given["rope_parameters"]["full_attention"]}
    return kept | sizes | own
