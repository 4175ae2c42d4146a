"""Read and write block heads in the layout of z-lab's `dflash`, which SGLang also reads.

In this layout, config.json describes the head's layers as if they were a Qwen3 model. The keys that
are specific to DFlash, such as `block_size`, are either in the object `dflash_config` or at the top
level. A head's *taps* are the target's layers whose hidden states it reads.
"""

from typing import Annotated

from eagle.errors import require
from eagle.heads.block.config import LAYER_KEY, NEUTRAL_SCALES, TAPS_KEY, BlockConfig, default_taps
from eagle.heads.files import Fields, HeadFiles
from eagle.heads.layouts import blocks
from eagle.heads.layouts.base import (
    Export,
    Folder,
    Layout,
    refuse_unknown_keys,
    taps_as_outputs,
    taps_from_outputs,
)
from eagle.heads.validation import (
    EMPTY_MEANS_DEFAULT,
    ConfigKeys,
    JsonObject,
    LayerNumbers,
    PositiveInteger,
)
from eagle.nn.architecture import Architecture

_DEFAULT_BLOCK_SIZE = 16
# These are vLLM's, JetSpec's and z-lab's names for one switch: causal attention within a block.
_CAUSAL_KEYS = ("causal", "causal_head", "is_causal")
# These keys belong to Domino, but SpecForge may write them for other heads, with these values.
_NEUTRAL_VALUES = {"shift_label": False, "pure_draft_prefix_len": 0}


class _NestingKeys(ConfigKeys):
    dflash_config: Annotated[JsonObject, EMPTY_MEANS_DEFAULT] = {}  # noqa: RUF012 (it is copied)
    """The keys that are specific to DFlash, as opposed to the keys that describe the layers."""


class _TapKeys(ConfigKeys):
    target_layer_ids: LayerNumbers | None = None
    """The target's layers whose outputs the head reads. By default they are spread evenly."""


class _DepthKeys(ConfigKeys):
    """The keys from which the taps follow, if the config does not list them."""

    num_target_layers: PositiveInteger
    """The number of the target's layers."""
    num_hidden_layers: PositiveInteger
    """The number of the head's layers, which is also the number of its taps."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of a block head in z-lab's style, or None for any other folder."""
    # A DFlash 2 head is known by its selector, whatever class its config names.
    if "candidate_selector.successor_codebook" in folder.checkpoint.shapes:
        return read_as("dflash2", folder)
    for kind, architecture in blocks.ARCHITECTURES.items():
        if any(architecture in listed for listed in folder.architectures):
            return read_as(kind, folder)
    return None


def nested_config(folder: Folder) -> Fields:
    """Return the config's `dflash_config`, which is empty if there is none."""
    return _NestingKeys.read(folder.fields, folder.config_name).dflash_config


def read_as(kind: str, folder: Folder) -> Layout:
    """Translate a config in z-lab's style into ours, for a block head of this `kind`."""
    method_keys = {*blocks.SHARED_KEYS, *blocks.keys_of_kind(kind)}
    nested = _checked_nested_config(kind, folder, method_keys)
    flat = {"block_size": _DEFAULT_BLOCK_SIZE} | folder.fields | nested

    fields = {
        LAYER_KEY: _layer_fields(folder, method_keys),
        TAPS_KEY: _read_taps(flat, folder.config_name),
        "sliding_window_non_causal": False,
    }
    for key in sorted(method_keys & flat.keys()):
        fields[key] = flat[key]

    causal_values = {bool(flat[key]) for key in _CAUSAL_KEYS if flat.get(key) is not None}
    require(
        len(causal_values) <= 1,
        f"{folder.config_name}: {', '.join(_CAUSAL_KEYS)} contradict each other",
    )
    if causal_values:
        fields["is_causal"] = causal_values.pop()

    # Some targets multiply their logits by a factor. A head that borrows the target's output layer
    # gets that factor in this package, but not in z-lab's code. So it is divided out again.
    logit_factor = _target_logit_factor(folder.target, fields.get("draft_vocab_size"))
    blocks.divide_scale(fields, "output_multiplier", logit_factor)
    return blocks.block_layout(kind, folder, fields)


def _checked_nested_config(kind: str, folder: Folder, method_keys: set[str]) -> Fields:
    """Return `dflash_config` without the keys that have no effect. Refuse an unknown key."""
    neutral_values: Fields = {
        key: value for key, value in _NEUTRAL_VALUES.items() if key not in method_keys
    }
    neutral_values["projector_type"] = kind
    nested = {}
    for key, value in nested_config(folder).items():
        is_neutral = key in neutral_values and value == neutral_values[key]
        if not is_neutral:
            nested[key] = value

    known_keys = {*method_keys, *blocks.TRAINING_KEYS, *_CAUSAL_KEYS, "target_layer_ids"}
    refuse_unknown_keys(nested, known_keys, folder.name)
    return nested


def _layer_fields(folder: Folder, method_keys: set[str]) -> Fields:
    """Return the part of the config that describes the head's layers."""
    other_keys = {*method_keys, "dflash_config"}
    layer = {key: value for key, value in folder.fields.items() if key not in other_keys}
    # Without use_sliding_window, transformers drops the window whatever layer_types says.
    if not layer.get("use_sliding_window"):
        layer["layer_types"] = None
    return layer


def _read_taps(fields: Fields, source: str) -> list[int]:
    """Return the head's taps in our numbering, from its list or else by z-lab's default rule."""
    tapped_layers = _TapKeys.read(fields, source).target_layer_ids
    if tapped_layers is not None:
        return taps_from_outputs(tapped_layers)
    depths = _DepthKeys.read(fields, source)
    return default_taps(depths.num_target_layers, depths.num_hidden_layers)


def write(head: Export) -> HeadFiles:
    """Convert a DFlash or DFlash 2 head into z-lab's layout, or refuse it."""
    config: BlockConfig = head.files.config
    require(
        head.files.vocabulary is None and not config.sample_from_anchor,
        "z-lab's layout has no draft vocabulary and no sample_from_anchor; use --to speculators",
    )
    return head.files._replace(fields=exported_fields(head, blocks.ARCHITECTURES[head.kind]))


def exported_fields(head: Export, architecture: str) -> Fields:
    """Return a block head's config in z-lab's style. `architecture` names the class to load it."""
    config: BlockConfig = head.files.config
    blocks.refuse_unexportable(head)
    nested: Fields = {
        "mask_token_id": config.mask_token_id,
        # Our tap i is the input of layer i. z-lab calls that state the output of layer i - 1.
        "target_layer_ids": taps_as_outputs(config.taps),
    }
    scales = blocks.exported_scales(head)
    # z-lab's code does not apply the target's factor on the logits, so the head must carry it.
    scales["output_multiplier"] *= _target_logit_factor(head.target, draft_vocab_size=None)
    for key, scale in scales.items():
        if scale != NEUTRAL_SCALES[key]:
            nested[key] = scale

    fields = blocks.exported_layer_fields(head.files)
    fields["architectures"] = [architecture]
    fields["block_size"] = config.block_size

    # By z-lab's default, exactly the layers with a sliding window are causal.
    causal_by_default = tuple(window is not None for window in config.shape.windows)
    if config.causal != causal_by_default:
        # A config can differ from that default only by making all layers causal, or none.
        is_causal = config.causal[0]
        fields["is_causal"] = is_causal
        nested["causal"] = is_causal

    # z-lab's loader needs this key, but uses it only if the taps are not listed.
    fields["num_target_layers"] = head.target.layers if head.target else config.taps[-1] + 1
    fields["dflash_config"] = nested | blocks.fields_of_kind(head)
    return fields


def _target_logit_factor(target: Architecture | None, draft_vocab_size: object) -> float:
    """Return how much larger a head's logits are in this package than in z-lab's code.

    Some targets multiply their logits by a factor. This package also applies that factor to a head
    that shares the target's output layer. z-lab's code does not.
    """
    if target is None:
        return 1.0
    # A head with a smaller vocabulary than the target's has a separate output layer.
    shares_output_layer = draft_vocab_size in (None, target.vocab_size)
    return target.logit_factor if shares_output_layer else 1.0
