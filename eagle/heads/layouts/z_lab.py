"""Read and write block heads in the layout of z-lab's `dflash`, which SGLang also reads."""

from eagle.errors import EagleError, require
from eagle.heads.base import Fields, HeadFiles, positive_integer
from eagle.heads.block.config import LAYER, TAPS, Z_LAB_ONLY, BlockConfig, default_taps
from eagle.heads.layouts import blocks
from eagle.heads.layouts.base import Export, Folder, Layout, layer_inputs, refuse_unknown
from eagle.nn.architecture import Architecture

_BLOCK_SIZE = 16
_CAUSAL_KEYS = ("causal", "causal_head", "is_causal")  # These are vLLM's, JetSpec's and z-lab's.
_NEUTRAL = {"shift_label": False, "pure_draft_prefix_len": 0}  # These are SpecForge's, for Domino.


def read(folder: Folder) -> Layout | None:
    if "candidate_selector.successor_codebook" in folder.checkpoint.shapes:
        return read_as("dflash2", folder)
    named = " ".join(folder.architectures)
    kinds = (kind for kind, name in blocks.ARCHITECTURES.items() if name in named)
    return next((read_as(kind, folder) for kind in kinds), None)


def nested_config(folder: Folder) -> Fields:
    nested = folder.fields.get("dflash_config") or {}
    if not isinstance(nested, dict):
        raise EagleError(f"{folder.name}: dflash_config must be an object")
    return nested


def read_as(kind: str, folder: Folder) -> Layout:
    """A key may stand in `dflash_config` or beside it."""
    source, keys = folder.name, {*blocks.SHARED_KEYS, *blocks.own_keys(kind)}
    neutral = _NEUTRAL | {"projector_type": kind}
    nested = {k: v for k, v in nested_config(folder).items() if (k, v) not in neutral.items()}
    refuse_unknown(
        nested, {*keys, *blocks.TRAINING_KEYS, *_CAUSAL_KEYS, "target_layer_ids"}, source
    )
    given = {"block_size": _BLOCK_SIZE} | folder.fields | nested
    if given.get("target_layer_ids") is None:
        counts = (positive_integer(given, f"num_{n}_layers", source) for n in ("target", "hidden"))
        taps = default_taps(*counts)
    else:
        taps = layer_inputs(given["target_layer_ids"], source)
    layer = {k: v for k, v in folder.fields.items() if k not in {*keys, "dflash_config"}}
    if not layer.get("use_sliding_window"):  # transformers then drops the window.
        layer["layer_types"] = None
    fields = {LAYER: layer, TAPS: taps, "sliding_window_non_causal": False}
    fields |= {key: given[key] for key in sorted(keys & given.keys())}
    if stated := {bool(given[key]) for key in _CAUSAL_KEYS if given.get(key) is not None}:
        require(len(stated) == 1, f"{source}: {', '.join(_CAUSAL_KEYS)} contradict each other")
        fields["is_causal"] = stated.pop()
    multiplier, factor = given.get("output_multiplier") or 1, _logit_factor(folder.target, fields)
    if factor != 1 and isinstance(multiplier, int | float):
        fields["output_multiplier"] = multiplier / factor
    return blocks.block_layout(kind, folder, fields)


def write(head: Export) -> HeadFiles:
    files = head.files
    config: BlockConfig = files.config
    own = blocks.exported_keys(head)
    require(
        files.vocabulary is None and not config.sample_from_anchor,
        "z-lab's layout has no draft vocabulary and no sample_from_anchor; use --to speculators",
    )
    scales = {key: getattr(config, key) for key in Z_LAB_ONLY}
    scales["input_embedding_scale"] *= head.embedding_scale
    scales["output_multiplier"] *= _logit_factor(head.target, {})
    nested = {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": [tap - 1 for tap in config.taps],
        **{key: value for key, value in scales.items() if value != Z_LAB_ONLY[key]},
    }
    fields = blocks.layer_config(files) | {"architectures": [blocks.ARCHITECTURES[head.kind]]}
    fields["block_size"] = config.block_size
    if config.causal != tuple(map(bool, config.shape.windows)):
        fields["is_causal"] = nested["causal"] = config.causal[0]
    # z-lab's loader needs this key, but uses it only if the taps are not listed.
    fields["num_target_layers"] = head.target.layers if head.target else config.taps[-1] + 1
    return files._replace(fields=fields | {"dflash_config": nested | own})


def _logit_factor(target: Architecture | None, fields: Fields) -> float:
    """Our heads share the target's output layer with its factor. z-lab's get the bare layer."""
    shares_it = target and fields.get("draft_vocab_size") in (None, target.vocab_size)
    return target.logit_factor if target and shares_it else 1.0
