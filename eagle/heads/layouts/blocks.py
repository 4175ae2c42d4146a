"""Shared steps for reading and writing block heads (DFlash, DSpark) in other projects' formats.

A block head drafts all its levels in one forward pass. A *layout* is one project's way of naming a
head's tensors and config keys.
"""

from typing import Any

from torch import Tensor

from eagle import registry
from eagle.errors import require, some_of
from eagle.heads.block.config import LAYER_KEY, METHOD_KEY, NEUTRAL_SCALES, TAPS_KEY
from eagle.heads.eagle.config import llama_fields, window_fields
from eagle.heads.files import EMBEDDINGS, Fields, HeadFiles
from eagle.heads.layouts.base import (
    Export,
    Folder,
    Layout,
    dtype_name,
    present_traits,
    stored_names,
)
from eagle.nn.checkpoint import MASK_EMBEDDING, load_weights_only

SHARED_KEYS = {
    "block_size",
    "mask_token_id",
    "is_causal",
    "sample_from_anchor",
    "draft_vocab_size",
    *NEUTRAL_SCALES,
}
"""The keys of config.json that have the same name and meaning in every layout of a block head."""

TRAINING_KEYS = {
    "max_anchors",
    "num_anchors",
    "confidence_head_alpha",
    "loss_decay_gamma",
    "embed_requires_grad",
    "attention_mode",
    "num_target_layers",
}
"""The keys that are safe to ignore, because they concern only training or repeat the sizes."""

ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkSpeculator",
}
"""The class name that a config lists under `architectures`, for each kind of block head."""

# Some of SpecForge's files keep the small modules that DSpark and Domino add to DFlash under the
# prefix `logit_head.`, which this rule removes.
_RENAMES = {r"logit_head\.(.*)": r"\1"}


def keys_of_kind(kind: str) -> tuple[str, ...]:
    """Return the keys of config.json that only this kind of block head has."""
    return registry.find("head", kind).own_keys


# The functions below read a block head that another project saved.


def block_layout(kind: str, folder: Folder, fields: Fields, *, uses_copies: bool = False) -> Layout:
    """Return the layout of a block head, whose `fields` are already in our layout.

    A file may hold copies of the target's embeddings and output layer. `uses_copies` says that the
    project which saved the file runs the head with those copies. Otherwise the copies are ignored,
    and the target's own tensors are used.
    """
    names = stored_names(folder, _RENAMES)
    fields = fields | {METHOD_KEY: kind}
    if folder.taps:
        fields[TAPS_KEY] = list(folder.taps)

    ignored_tensors = {"verifier_norm.weight", "verifier_lm_head.weight"}
    if uses_copies:
        fields["own_lm_head"] = True
    else:
        ignored_tensors.add(EMBEDDINGS)
        if _uses_target_output_layer(fields):
            ignored_tensors.add("lm_head.weight")

    # Some targets scale their embeddings, and the head must divide that scale out again. A head
    # with its own copy of the embeddings has nothing to divide out.
    embedding_scale = 1 if uses_copies else folder.embedding_scale
    divide_scale(fields, "input_embedding_scale", embedding_scale)

    tensors = {}
    if (folder.checkpoint.folder / MASK_EMBEDDING).exists():
        fields["own_mask_embedding"] = True
        # The head will divide every input by `embedding_scale`. The stored vector is unscaled, so
        # it is multiplied here to cancel that.
        tensors["mask_embedding"] = _read_mask_embedding(folder, fields) * embedding_scale

    used_names = {name: stored for name, stored in names.items() if name not in ignored_tensors}
    return Layout(kind, fields, used_names, tensors=tensors)


def divide_scale(fields: Fields, key: str, divisor: float) -> None:
    """Divide the factor that `fields` has under `key`, in place. A missing factor counts as 1.

    A value that is not a number is left for the head's parser to refuse.
    """
    factor = fields[key] if fields.get(key) else 1
    if divisor != 1 and isinstance(factor, int | float):
        fields[key] = factor / divisor


def _uses_target_output_layer(fields: Fields) -> bool:
    """Return whether the head drafts the whole vocabulary, and does not set `own_lm_head`."""
    vocab_size = fields[LAYER_KEY].get("vocab_size")
    drafts_every_token = fields.get("draft_vocab_size") in (None, vocab_size)
    return drafts_every_token and not fields.get("own_lm_head")


def _read_mask_embedding(folder: Folder, fields: Fields) -> Tensor:
    """Read the vector [hidden] that vLLM puts in place of the mask token's embedding."""
    path = folder.checkpoint.folder / MASK_EMBEDDING
    stored: Any = load_weights_only(path)
    if isinstance(stored, dict):
        mask_token = fields.get("mask_token_id")
        stored_token = stored.get("mask_token_id", mask_token)
        require(stored_token == mask_token, f"{path} is for another mask token")
        stored = stored.get("embedding")
    require(isinstance(stored, Tensor), f"{path} must hold a tensor, or one named embedding")
    return stored.flatten().float()


# The functions below write a block head for another engine.


def refuse_unexportable(head: Export) -> None:
    """Refuse a block head that no engine's layout can describe."""
    config = head.files.config
    has_copies = config.own_lm_head or EMBEDDINGS in head.files.weights
    hint = "if they are the target's, give --base-model-path"
    unsupported = present_traits(
        {
            "Gemma 4's layers": config.shape.is_gemma4,
            "a mask embedding of its own": config.own_mask_embedding,
            f"its own embeddings or output layer ({hint})": has_copies,
        }
    )
    require(not unsupported, f"--to {head.engine} cannot run a head with {some_of(unsupported)}")


def fields_of_kind(head: Export) -> Fields:
    """Return the head's values for the keys that only its kind of block head has."""
    return {key: getattr(head.files.config, key) for key in keys_of_kind(head.kind)}


def exported_scales(head: Export) -> dict[str, float]:
    """Return the head's value for each key of `NEUTRAL_SCALES`, as another engine needs it.

    Other engines feed a head unscaled embeddings, so the target's embedding scale is folded in.
    """
    scales = {key: getattr(head.files.config, key) for key in NEUTRAL_SCALES}
    scales["input_embedding_scale"] *= head.embedding_scale
    return scales


def exported_layer_fields(files: HeadFiles) -> Fields:
    """Return transformers' config of a Qwen3 model with the head's layers."""
    shape = files.config.shape
    fields = llama_fields(shape) | window_fields(shape)
    del fields["architectures"]
    return fields | {
        "model_type": "qwen3",
        "head_dim": shape.head_dim,
        "attention_bias": shape.qkv_bias,
        "use_sliding_window": any(shape.windows),
        "tie_word_embeddings": False,
        "dtype": dtype_name(files.weights["fc.weight"]),
    }
