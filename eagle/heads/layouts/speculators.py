"""Read the heads of the speculators library, and write block heads for it.

Our own block heads are stored in this layout too.
"""

import math

from eagle.errors import EagleError, require, some_of
from eagle.heads.base import OWN_KEY, Fields, HeadFiles
from eagle.heads.block.config import (
    LAYER,
    METHOD,
    OWN_MASK,
    OWN_OUTPUT,
    TAPS,
    Z_LAB_ONLY,
    BlockConfig,
)
from eagle.heads.eagle.eagle3 import NORMS, TAPS_KEY
from eagle.heads.layouts import blocks, upstream
from eagle.heads.layouts.base import Export, Folder, Layout, refuse_unknown

_BLOCK_KEYS = {METHOD, LAYER, TAPS, OWN_MASK, OWN_OUTPUT, *blocks.SHARED_KEYS}
_BLOCK_KEYS |= {"target_hidden_size", "sliding_window_non_causal"}
# These change nothing that a head computes.
_DESCRIPTIVE_KEYS = {OWN_KEY, "architectures", "auto_map", "model_type", "dtype", "torch_dtype"}
_DESCRIPTIVE_KEYS |= {"speculators_config", "speculators_version", "transformers_version"}
_DESCRIPTIVE_KEYS |= {"has_no_defaults_at_init", "_name_or_path", "tie_word_embeddings"}


def read(folder: Folder) -> Layout | None:
    if METHOD not in folder.fields:
        return None
    method, layer = str(folder.fields[METHOD]), folder.fields.get(LAYER)
    readers = {"eagle": _eagle1, "eagle3": _eagle3} | dict.fromkeys(blocks.ARCHITECTURES, _block)
    require(
        method in readers,
        f"{folder.name} is a {method} speculator, which is an unknown layout; "
        f"these are known: {', '.join(readers)}",
    )
    if not isinstance(layer, dict):
        raise EagleError(f"{folder.name}: {LAYER} must be an object")
    return readers[method](folder, layer)


def _eagle1(folder: Folder, layer: Fields) -> Layout:
    require(
        not folder.fields.get("layernorms"),
        f"{folder.name} has HASS's extra norms, which EAGLE lacks",
    )
    own = {"num_hidden_layers": 1, "bias": folder.fields.get("fusion_bias", False)}
    layout = upstream.eagle1(folder, {"model_type": "llama", **layer, **own})
    layout.names.pop("lm_head.weight", None)  # It is a copy of the target's.
    return layout


def _eagle3(folder: Folder, layer: Fields) -> Layout:
    keys = {"draft_vocab_size", "target_hidden_size", TAPS_KEY, *NORMS} & folder.fields.keys()
    own = {key: folder.fields[key] for key in sorted(keys)}
    return upstream.eagle3(folder, {"model_type": "qwen3", **layer, **own})


def _block(folder: Folder, layer: Fields) -> Layout:
    kind = folder.fields[METHOD]
    known = {*_BLOCK_KEYS, *blocks.own_keys(kind)}
    refuse_unknown(folder.fields, known | _DESCRIPTIVE_KEYS | blocks.TRAINING_KEYS, folder.name)
    fields = {key: value for key, value in folder.fields.items() if key in known}
    return blocks.block_layout(kind, folder, fields)


def write(head: Export) -> HeadFiles:
    config: BlockConfig = head.files.config
    own, layer = blocks.exported_keys(head), blocks.layer_config(head.files)
    require(
        head.engine != "llama.cpp" or own.get("markov_head_type") == "vanilla",
        "llama.cpp runs only the vanilla Markov head",
    )
    scales = {key: getattr(config, key) for key in Z_LAB_ONLY}
    scales["input_embedding_scale"] *= head.embedding_scale
    found = [key for key, value in scales.items() if not math.isclose(value, Z_LAB_ONLY[key])]
    layers = zip(config.causal, config.shape.windows, strict=True)
    if any(causal and not window for causal, window in layers):
        found.append("is_causal")
    require(not found, f"speculators cannot run a head with {some_of(found)}")
    greedy = {"proposal_type": "greedy", "speculative_tokens": config.levels}
    fields = own | {
        "architectures": [blocks.ARCHITECTURES[head.kind]],
        METHOD: head.kind,
        LAYER: layer,
        TAPS: list(config.taps),
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "draft_vocab_size": config.draft_vocab_size,
        "sliding_window_non_causal": not any(config.causal),
        "dtype": layer["dtype"],
        "speculators_config": {
            "algorithm": head.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": None, "architectures": []},
        },
    }
    return head.files._replace(fields=fields)
