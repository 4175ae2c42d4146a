"""What the layouts of block heads share."""

from typing import Any

from torch import Tensor

from eagle import registry
from eagle.errors import require, some_of
from eagle.heads.base import EMBEDDINGS, Fields, HeadFiles
from eagle.heads.block.config import LAYER, METHOD, OWN_MASK, OWN_OUTPUT, TAPS, Z_LAB_ONLY
from eagle.heads.eagle.config import llama_fields, window_fields
from eagle.heads.layouts.base import Export, Folder, Layout, renamed
from eagle.nn.checkpoint import MASK_EMBEDDING, load_weights_only

SHARED_KEYS = {"block_size", "mask_token_id", "is_causal", "sample_from_anchor", *Z_LAB_ONLY}
SHARED_KEYS |= {"draft_vocab_size"}
# These concern only training, or repeat what the sizes already say.
TRAINING_KEYS = {"max_anchors", "num_anchors", "confidence_head_alpha", "loss_decay_gamma"}
TRAINING_KEYS |= {"embed_requires_grad", "attention_mode", "num_target_layers"}
ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkSpeculator",
}
_OUR_NAMES = {r"logit_head\.(.*)": r"\1"}  # SpecForge once kept the small heads under this name.


def own_keys(kind: str) -> Fields:
    """Return the config keys that only this kind has, with their defaults."""
    return dict(registry.find("head", kind).own_keys)


def block_layout(kind: str, folder: Folder, fields: Fields, *, uses_copies: bool = False) -> Layout:
    """`fields` are already in our layout.

    A file may hold copies of the target's embeddings and output layer. Only a project that
    `uses_copies` reads them, and the others put the target's own in their place.
    """
    names, layer = renamed(folder, _OUR_NAMES), fields.get(LAYER)
    unused = {"verifier_norm.weight", "verifier_lm_head.weight"}
    vocab = layer.get("vocab_size") if isinstance(layer, dict) else None
    fields = fields | {METHOD: kind} | ({TAPS: list(folder.taps)} if folder.taps else {})
    if uses_copies:
        fields[OWN_OUTPUT] = True
    else:
        is_whole = fields.get("draft_vocab_size") in (None, vocab) and not fields.get(OWN_OUTPUT)
        unused |= {EMBEDDINGS, "lm_head.weight"} if is_whole else {EMBEDDINGS}
    scale, given = 1 if uses_copies else folder.embedding_scale, fields.get("input_embedding_scale")
    if scale != 1 and isinstance(given or 1, int | float):
        fields["input_embedding_scale"] = (given or 1) / scale
    tensors = {}
    if (folder.checkpoint.folder / MASK_EMBEDDING).exists():
        fields[OWN_MASK], tensors["mask_embedding"] = True, _mask(folder, fields) * scale
    used = {ours: stored for ours, stored in names.items() if ours not in unused}
    return Layout(kind, fields, used, tensors=tensors)


def _mask(folder: Folder, fields: Fields) -> Tensor:
    """vLLM puts this vector in place of the mask token's embedding."""
    path, token = folder.checkpoint.folder / MASK_EMBEDDING, fields.get("mask_token_id")
    stored: Any = load_weights_only(path)
    if isinstance(stored, dict):
        require(stored.get("mask_token_id", token) == token, f"{path} is for another mask token")
        stored = stored.get("embedding")
    require(isinstance(stored, Tensor), f"{path} must hold a tensor, or one named embedding")
    return stored.flatten().float()


def exported_keys(head: Export) -> Fields:
    """Return the keys of this kind of head. Refuse what no engine's layout can say."""
    config, weights = head.files.config, head.files.weights
    traits = {
        "Gemma 4's layers": config.shape.is_gemma4,
        "a mask embedding of its own": config.own_mask_embedding,
        "its own embeddings or output layer (if they are the target's, give --base-model-path)": (
            config.own_lm_head or EMBEDDINGS in weights
        ),
    }
    found = [name for name, present in traits.items() if present]
    require(not found, f"--to {head.engine} cannot run a head with {some_of(found)}")
    return {key: getattr(config, key) for key in own_keys(head.kind)}


def layer_config(files: HeadFiles) -> Fields:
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
