"""Read the heads of the speculators library, and write P-EAGLE and block heads for it.

Its config.json names the method under `speculators_model_type`, and nests the sizes of the layers
under `transformer_layer_config`. A *block head*, such as DFlash or DSpark, drafts all its levels in
one forward pass. Our own block heads are stored in this layout too.
"""

import math
from typing import Annotated

from pydantic import AliasPath, Field

from eagle.errors import EagleError, require, some_of
from eagle.heads.block.config import (
    LAYER_KEY,
    METHOD_KEY,
    NEUTRAL_SCALES,
    TAPS_KEY,
    BlockConfig,
    LayerKeys,
)
from eagle.heads.eagle import eagle3, peagle
from eagle.heads.eagle.config import llama_fields, window_fields
from eagle.heads.files import EMBEDDINGS, OWN_KEY, Fields, HeadFiles
from eagle.heads.layouts import blocks, upstream
from eagle.heads.layouts.base import (
    Export,
    Folder,
    Layout,
    dtype_name,
    present_traits,
    refuse_unknown_keys,
)
from eagle.heads.validation import ConfigKeys, PositiveInteger

# These keys of a block head's config are passed on to our parser.
_BLOCK_KEYS = {
    METHOD_KEY,
    LAYER_KEY,
    TAPS_KEY,
    "own_mask_embedding",
    "own_lm_head",
    "target_hidden_size",
    "sliding_window_non_causal",
    *blocks.SHARED_KEYS,
}
# These keys change nothing that a head computes.
_DESCRIPTIVE_KEYS = {
    OWN_KEY,
    "architectures",
    "auto_map",
    "model_type",
    "dtype",
    "torch_dtype",
    "speculators_config",
    "speculators_version",
    "transformers_version",
    "has_no_defaults_at_init",
    "_name_or_path",
    "tie_word_embeddings",
}


class _ProposalKeys(ConfigKeys):
    speculative_tokens: Annotated[
        PositiveInteger,
        Field(
            validation_alias=AliasPath(
                "speculators_config", "proposal_methods", 0, "speculative_tokens"
            )
        ),
    ] = peagle.DEFAULT_LEVELS
    """The number of levels that the head was trained for."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of a head that speculators saved, or None for any other folder."""
    if METHOD_KEY not in folder.fields:
        return None
    method = str(folder.fields[METHOD_KEY])
    readers = {"eagle": _read_eagle1, "eagle3": _read_eagle3, "peagle": _read_peagle}
    readers |= dict.fromkeys([*blocks.ARCHITECTURES, "domino"], _read_block)
    require(
        method in readers,
        f"{folder.name} is a speculator of the type {method}, which is an unknown layout; "
        f"these are known: {', '.join(readers)}",
    )

    layer = LayerKeys.read(folder.fields, folder.config_name).transformer_layer_config
    read_method = readers[method]
    return read_method(folder, layer)


def _read_eagle1(folder: Folder, layer: Fields) -> Layout:
    """Convert an EAGLE-1 config into upstream's flat layout. The head always gets one layer."""
    require(
        not folder.fields.get("layernorms"),
        f"{folder.name} has HASS's extra norms, which EAGLE lacks",
    )
    fields = {"model_type": "llama"} | layer
    fields["num_hidden_layers"] = 1
    fields["bias"] = folder.fields.get("fusion_bias", False)

    layout = upstream.eagle1_layout(folder, fields)
    layout.names.pop("lm_head.weight", None)  # The file's output layer is a copy of the target's.
    return layout


def _read_eagle3(folder: Folder, layer: Fields) -> Layout:
    """Convert an EAGLE-3 config into upstream's layout, in which no keys are nested."""
    fields = {"model_type": "qwen3"} | layer  # As in speculators, the default layer is Qwen3's.
    head_keys = ["draft_vocab_size", "target_hidden_size", eagle3.TAPS_KEY, *eagle3.NORM_KEYS]
    for key in sorted(head_keys):
        if key in folder.fields:
            fields[key] = folder.fields[key]
    return upstream.eagle3_layout(folder, fields)


def _read_peagle(folder: Folder, layer: Fields) -> Layout:
    """Read a P-EAGLE head as an EAGLE-3 head, and add its mask token and its depth."""
    layout = _read_eagle3(folder, layer)
    require(
        peagle.MASK_HIDDEN in {*layout.names, *layout.tensors},
        f"{folder.name} is a P-EAGLE head, but it lacks the tensor {peagle.MASK_HIDDEN}",
    )
    proposal = _ProposalKeys.read(folder.fields, folder.config_name)
    layout.fields["mask_token_id"] = folder.fields.get("mask_token_id")
    layout.fields[peagle.LEVELS_KEY] = proposal.speculative_tokens
    return layout


def _read_block(folder: Folder, layer: Fields) -> Layout:
    """Read a block head, dropping the config keys that do not affect drafting.

    `layer` is unused, and is here only because all the readers take the same arguments. The layers'
    sizes are passed on unchanged, under the config key `LAYER_KEY`.
    """
    kind = folder.fields[METHOD_KEY]
    applied_keys = {*_BLOCK_KEYS, *blocks.keys_of_kind(kind)}
    ignored_keys = _DESCRIPTIVE_KEYS | blocks.TRAINING_KEYS
    refuse_unknown_keys(folder.fields, applied_keys | ignored_keys, folder.name)

    fields = {key: value for key, value in folder.fields.items() if key in applied_keys}
    return blocks.block_layout(kind, folder, fields)


def write(head: Export) -> HeadFiles:
    """Convert a block head into the layout of speculators, which vLLM also reads."""
    config: BlockConfig = head.files.config
    blocks.refuse_unexportable(head)
    kind_fields = blocks.fields_of_kind(head)
    # DSpark is the only kind that is exported to llama.cpp in this layout. Its "Markov head" is the
    # module that adds a bias to the logits, according to the previous token.
    require(
        head.engine != "llama.cpp" or kind_fields.get("markov_head_type") == "vanilla",
        "llama.cpp runs only the vanilla Markov head",
    )
    unsupported = _unsupported_keys(head)
    require(not unsupported, f"speculators cannot run a head with {some_of(unsupported)}")

    layer = blocks.exported_layer_fields(head.files)
    fields = {
        **kind_fields,
        "architectures": [blocks.ARCHITECTURES[head.kind]],
        METHOD_KEY: head.kind,
        LAYER_KEY: layer,
        TAPS_KEY: list(config.taps),
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "draft_vocab_size": config.draft_vocab_size,
        "sliding_window_non_causal": not any(config.causal),
        "dtype": layer["dtype"],
        "speculators_config": _proposal_fields(head),
    }
    return head.files._replace(fields=fields)


def write_peagle(head: Export) -> HeadFiles:
    """Convert a P-EAGLE head into the layout of speculators, which vLLM also reads."""
    config: peagle.PEagleConfig = head.files.config
    shape = config.shape
    traits = {
        "Gemma 4's layers": shape.is_gemma4,
        "biases in its layers": shape.qkv_bias or shape.output_bias or shape.mlp_bias,
        "final_logit_softcapping": config.soft_cap,
        "no taps": config.taps == (),
        "another hidden_size than its target": shape.hidden_size != config.target_hidden_size,
        "no lm_head of its own": config.target_lm_head and head.engine == "speculators",
        # vLLM does not pass this key on to a P-EAGLE head.
        "fc_norm": config.fc_norm and head.engine == "vllm",
    }
    unsupported = present_traits(traits)
    require(not unsupported, f"--to {head.engine} cannot run a head with {some_of(unsupported)}")

    layer = llama_fields(shape) | window_fields(shape)
    del layer["architectures"]
    layer["model_type"] = "qwen3" if shape.qk_norm else "llama"
    layer["head_dim"] = shape.head_dim
    layer["use_sliding_window"] = any(shape.windows)
    layer["tie_word_embeddings"] = False

    fields = {
        "architectures": ["PEagleDraftModel"],
        METHOD_KEY: "peagle",
        LAYER_KEY: layer,
        eagle3.TAPS_KEY: None if config.taps is None else list(config.taps),
        "mask_token_id": config.mask_token_id,
        "draft_vocab_size": config.draft_vocab_size,
        "dtype": dtype_name(head.files.weights["fc.weight"]),
        "speculators_config": _proposal_fields(head),
    }
    for key in eagle3.NORM_KEYS:
        fields[key] = getattr(config, key)

    # If the file has no embeddings, vLLM uses the target's, but speculators does not.
    weights = dict(head.files.weights)
    if head.engine == "speculators":
        if head.read_embeddings is None:
            raise EagleError(
                "speculators needs the target's name and its embeddings in a P-EAGLE head's files; "
                "give --base-model-path"
            )
        if EMBEDDINGS not in weights:
            weights[EMBEDDINGS] = head.read_embeddings().to("cpu", weights["fc.weight"].dtype)
    return head.files._replace(fields=fields, weights=weights)


def _proposal_fields(head: Export) -> Fields:
    """Return `speculators_config`, which names the target and the number of tokens to draft."""
    proposal = {"proposal_type": "greedy", "speculative_tokens": head.files.config.levels}
    return {
        "algorithm": head.kind,
        "default_proposal_method": "greedy",
        "proposal_methods": [proposal],
        "verifier": {"name_or_path": head.target_name, "architectures": []},
    }


def _unsupported_keys(head: Export) -> list[str]:
    """Return the keys that the head would need, and that the layout of speculators lacks."""
    config: BlockConfig = head.files.config
    keys = []
    for key, scale in blocks.exported_scales(head).items():
        if not math.isclose(scale, NEUTRAL_SCALES[key]):
            keys.append(key)

    # In speculators, only a layer with a sliding window can be causal.
    layers = zip(config.causal, config.shape.windows, strict=True)
    if any(is_causal and not window for is_causal, window in layers):
        keys.append("is_causal")
    return keys
