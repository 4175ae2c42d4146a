"""A block head's config.json in our layout, which is that of the speculators library."""

from dataclasses import dataclass, replace
from typing import Any

from eagle.errors import EagleError, require
from eagle.heads.base import Fields, checked_draft_vocab_size, checked_taps, positive_integer
from eagle.heads.eagle.config import GEMMA4, EagleConfig, layer_fields, layer_windows, parse_sizes
from eagle.nn.architecture import Architecture
from eagle.options import MAX_LEVELS

METHOD, LAYER, TAPS = (
    "speculators_model_type",
    "transformer_layer_config",
    "aux_hidden_state_layer_ids",
)
OWN_OUTPUT, OWN_MASK = "own_lm_head", "own_mask_embedding"  # These two keys are ours alone.
# Only z-lab's layout has these keys. Each is given with the value that changes nothing.
Z_LAB_ONLY = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}
_DEFAULT_BLOCK = 8


@dataclass(frozen=True, kw_only=True)
class BlockConfig(EagleConfig):
    levels: int
    block_size: int  # The root, and then the mask tokens.
    taps: tuple[int, ...]
    mask_token_id: int
    # The root's slot predicts the first level. If not, each slot predicts the token in its place.
    sample_from_anchor: bool
    causal: tuple[bool, ...]  # For each layer, whether a slot sees only the slots before it.
    input_embedding_scale: float
    output_multiplier: float
    final_logit_softcapping: float
    own_lm_head: bool  # It has its own output layer, even for the whole vocabulary.
    own_mask_embedding: bool

    @property
    def soft_cap(self) -> float:
        return self.final_logit_softcapping

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        return checked_taps(self.taps, target.layers)


def default_taps(target_layers: int, layers: int) -> list[int]:
    """Return z-lab's choice, counted as the inputs of layers."""
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + n * (target_layers - 4) / (layers - 1)) + 1 for n in range(layers)]


def new_block_fields(method: str, target: Architecture, **options: Any) -> Fields:
    """`options` are head options of `eagle train`."""
    layer = layer_fields(
        target, options["intermediate_size"], options["rope_scaling"], options["num_layers"]
    )
    del layer["architectures"]
    layer |= {"model_type": "qwen3", "head_dim": target.hidden_size // target.heads}
    # Even one layer gets three taps, as EAGLE-3 does.
    spread = default_taps(target.layers, max(layer["num_hidden_layers"], 3))
    usable = sorted({min(max(tap, 0), target.layers - 1) for tap in spread})
    return {
        METHOD: method,
        LAYER: layer,
        TAPS: list(options["taps"]) or usable,
        "block_size": options["block_size"] or _DEFAULT_BLOCK,
        "mask_token_id": target.vocab_size - 1,  # A mask's place in the block sets it apart.
        "draft_vocab_size": checked_draft_vocab_size(target, options["draft_vocab_size"]),
    }


def parse_block(fields: Fields, source: object, *, from_anchor: bool, non_causal: bool) -> Fields:
    """Return the fields of a `BlockConfig`. The keywords are the defaults of this kind."""
    if not isinstance(layer := fields.get(LAYER), dict):
        raise EagleError(f"{source}: {LAYER} must be an object")
    plain = {
        "model_type": GEMMA4 if layer.get("model_type") == GEMMA4 else "qwen3",
        "layer_types": None,
        "use_sliding_window": False,
        "is_causal": None,
    }
    sizes = parse_sizes(
        layer | plain | {"draft_vocab_size": fields.get("draft_vocab_size")}, source
    )
    shape = sizes["shape"] = replace(
        sizes["shape"], windows=layer_windows(layer, sizes["shape"].layers, source)
    )
    taps, mask = fields.get(TAPS), fields.get("mask_token_id")
    require(
        isinstance(taps, list) and taps and all(type(tap) is int for tap in taps),
        f"{source} must list its taps, as {TAPS} or target_layer_ids",
    )
    require(
        type(mask) is int and 0 <= mask < shape.vocab_size,
        f"{source}: mask_token_id must be a token of the vocabulary",
    )
    require(
        fields.get("target_hidden_size") in (None, shape.hidden_size),
        f"{source} has a target_hidden_size other than its own, which no block head here applies",
    )
    block = positive_integer({"block_size": _DEFAULT_BLOCK} | fields, "block_size", source)
    from_anchor = bool(fields.get("sample_from_anchor", from_anchor))
    levels = block - (not from_anchor)
    require(1 <= levels <= MAX_LEVELS, f"{source}: a block must draft 1 to {MAX_LEVELS} tokens")
    require(
        all(window is None or window >= block for window in shape.windows),
        f"{source}: sliding_window must be at least block_size",
    )
    slides_causally = not fields.get("sliding_window_non_causal", non_causal)
    stated = fields.get("is_causal")
    causal = (
        bool(window and slides_causally if stated is None else stated) for window in shape.windows
    )
    scales = {name: fields.get(name) or neutral for name, neutral in Z_LAB_ONLY.items()}
    require(
        all(isinstance(value, int | float) and value >= 0 for value in scales.values()),
        f"{source}: {', '.join(scales)} must be positive numbers",
    )
    own = {"levels": levels, "block_size": block, "sample_from_anchor": from_anchor}
    own |= {key: bool(fields.get(key)) for key in (OWN_OUTPUT, OWN_MASK)}
    return (
        sizes
        | scales
        | own
        | {"taps": tuple(taps or ()), "mask_token_id": mask, "causal": tuple(causal)}
    )
