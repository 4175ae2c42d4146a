"""Read and write block heads in the layouts of z-lab's `dflash` and of speculators."""

from collections.abc import Collection
from typing import Any

from eagle.errors import EagleError, require, some_of
from eagle.heads.base import OWN_KEY, Fields, HeadFiles, positive_integer
from eagle.heads.block.config import LAYER, METHOD, TAPS, Z_LAB_ONLY, BlockConfig, default_taps
from eagle.heads.eagle.config import llama_fields, window_fields

_SHARED_KEYS = ("block_size", "mask_token_id", "is_causal", *Z_LAB_ONLY)
_SPECULATORS_KEYS = {METHOD, LAYER, TAPS, "draft_vocab_size", "target_hidden_size"}
_SPECULATORS_KEYS |= {"sample_from_anchor", "sliding_window_non_causal"}
# These change nothing that a head computes.
_DESCRIPTIVE_KEYS = {OWN_KEY, "architectures", "auto_map", "model_type", "dtype", "torch_dtype"}
_DESCRIPTIVE_KEYS |= {"speculators_config", "speculators_version", "transformers_version"}
_DESCRIPTIVE_KEYS |= {"has_no_defaults_at_init", "_name_or_path", "tie_word_embeddings"}
_Z_LAB_BLOCK = 16


def from_speculators(fields: Fields, own_keys: Collection[str], source: str) -> Fields:
    known = {*_SHARED_KEYS, *_SPECULATORS_KEYS, *own_keys}
    _refuse_unknown(fields, known | _DESCRIPTIVE_KEYS, source)
    return {key: value for key, value in fields.items() if key in known}


def from_z_lab(fields: Fields, method: str, own_keys: Collection[str], source: str) -> Fields:
    nested = fields.get("dflash_config") or {}
    require(isinstance(nested, dict), f"{source}: dflash_config must be an object")
    keys = {*_SHARED_KEYS, *own_keys}
    _refuse_unknown(nested, keys | {"target_layer_ids", "num_target_layers"}, source)
    given = {"block_size": _Z_LAB_BLOCK} | fields | nested
    # z-lab numbers a tap by the layer that outputs it, so theirs is one lower.
    outputs: Any = given.get("target_layer_ids")
    if outputs is None:
        counts = (positive_integer(given, f"num_{n}_layers", source) for n in ("target", "hidden"))
        taps = default_taps(*counts)
    else:
        is_sound = isinstance(outputs, list) and all(type(each) is int for each in outputs)
        taps = [layer + 1 for layer in outputs] if is_sound else []
    layer = {key: value for key, value in fields.items() if key not in {*keys, "dflash_config"}}
    if not layer.get("use_sliding_window"):  # transformers then drops the window.
        layer["layer_types"] = None
    own = {key: given[key] for key in sorted(keys & given.keys())}
    return {METHOD: method, LAYER: layer, TAPS: taps, "sliding_window_non_causal": False, **own}


def to_z_lab(files: HeadFiles, architecture: str, own: Fields, target_layers: int | None) -> Fields:
    """`own` holds the keys of this kind of head."""
    config: BlockConfig = files.config
    require(
        files.vocabulary is None and not config.sample_from_anchor,
        "z-lab's layout has no draft vocabulary and no sample_from_anchor; use --to speculators",
    )
    nested = {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": [t - 1 for t in config.taps],
    }
    nested |= {
        key: getattr(config, key) for key, n in Z_LAB_ONLY.items() if getattr(config, key) != n
    }
    fields = _layer(files) | {"architectures": [architecture], "block_size": config.block_size}
    if config.causal != tuple(map(bool, config.shape.windows)):
        fields["is_causal"] = config.causal[0]
    # z-lab's loader needs this key, but uses it only if the taps are not listed.
    fields["num_target_layers"] = target_layers or config.taps[-1] + 1
    return fields | {"dflash_config": nested | own}


def to_speculators(files: HeadFiles, architecture: str, own: Fields) -> Fields:
    config: BlockConfig = files.config
    found = [key for key, neutral in Z_LAB_ONLY.items() if getattr(config, key) != neutral]
    if any(
        causal and not window
        for causal, window in zip(config.causal, config.shape.windows, strict=True)
    ):
        found.append("is_causal")
    require(not found, f"speculators cannot run a head with {some_of(found)}")
    method, layer = files.fields[METHOD], _layer(files)
    greedy = {"proposal_type": "greedy", "speculative_tokens": config.levels}
    return own | {
        "architectures": [architecture],
        METHOD: method,
        LAYER: layer,
        TAPS: list(config.taps),
        **{
            key: getattr(config, key)
            for key in ("block_size", "mask_token_id", "sample_from_anchor")
        },
        "draft_vocab_size": config.draft_vocab_size,
        "sliding_window_non_causal": not any(config.causal),
        "dtype": layer["dtype"],
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": None, "architectures": []},
        },
    }


def _layer(files: HeadFiles) -> Fields:
    shape = files.config.shape
    fields = llama_fields(shape) | window_fields(shape)
    del fields["architectures"]
    return fields | {
        "model_type": "qwen3",
        "head_dim": shape.head_dim,
        "attention_bias": shape.qkv_bias,
        "use_sliding_window": any(shape.windows),
        "tie_word_embeddings": False,
        "dtype": str(files.weights["fc.weight"].dtype).removeprefix("torch."),
    }


def _refuse_unknown(fields: Fields, known: Collection[str], source: str) -> None:
    if unknown := [key for key, value in fields.items() if key not in known and value is not None]:
        raise EagleError(f"{source} has {some_of(unknown)}, which no block head here applies")
