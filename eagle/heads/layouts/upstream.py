"""Read EAGLE-1 and EAGLE-3 in upstream's layout, which ours and the servers' extend."""

import re

import torch

from eagle.errors import require
from eagle.heads.base import EMBEDDINGS, Fields
from eagle.heads.eagle.config import nested_fields
from eagle.heads.eagle.eagle3 import SHARED_OUTPUT, TAPS_KEY, USES_TAPS
from eagle.heads.layouts.base import Folder, Layout, renamed

_ARCHITECTURE = re.compile("ForCausalLM|^(eagle|llama)", re.IGNORECASE)
_OUR_NAMES = {
    r"(?:midlayer|transformer)\.(.*)": r"layers.0.\1",
    r"fusion_fc\.(.*)": r"fc.\1",
    **{
        rf"aux_norm_{name}\.weight": f"fc_norm.{n}.weight"
        for n, name in enumerate(["low", "mid", "high"])
    },
}


def read(folder: Folder) -> Layout | None:
    if not is_causal_lm(folder):
        return None
    if is_eagle3(folder):
        return eagle3(folder, eagle3_fields(folder))
    if not {"fc.weight", "layers.0.mlp.up_proj.weight"} & our_names(folder).keys():
        return None
    # Upstream ignores head_dim, and builds a Llama layer whatever the config says.
    as_llama = {} if folder.is_ours else {"model_type": "llama"}
    return eagle1(folder, folder.fields | as_llama | {"head_dim": None})


def is_causal_lm(folder: Folder) -> bool:
    """Upstream's config has no mark of its own. It names a model such as LlamaForCausalLM."""
    return folder.is_ours or all(map(_ARCHITECTURE.search, folder.architectures))


def is_eagle3(folder: Folder) -> bool:
    """Either tensor is enough, so that a head which lacks the other is told so."""
    has_midlayer = "midlayer.mlp.up_proj.weight" in folder.checkpoint.shapes
    return has_midlayer or "layers.0.hidden_norm.weight" in our_names(folder)


def our_names(folder: Folder) -> dict[str, str]:
    require(
        not any(name.startswith("model.") for name in folder.checkpoint.shapes),
        f"{folder.name} is a language model, not a head; give it as --base-model-path",
    )
    return renamed(folder, _OUR_NAMES)


def eagle3_fields(folder: Folder) -> Fields:
    """Upstream builds one Llama layer, whatever the config says. Some give the target's layers."""
    if folder.is_ours:
        return folder.fields
    has_more = any(name.startswith("layers.") for name in folder.checkpoint.shapes)
    return folder.fields | {"model_type": "llama"} | ({} if has_more else {"num_hidden_layers": 1})


def eagle1(folder: Folder, fields: Fields) -> Layout:
    """`fields` are already in our layout."""
    folder.refuse_taps()
    names, factors = our_names(folder), {}
    if folder.embedding_scale != 1 and EMBEDDINGS not in names and "fc.weight" in names:
        width = folder.checkpoint.shapes[names["fc.weight"]][-1]
        is_embedding = torch.arange(width) < width // 2
        factors["fc.weight"] = torch.where(is_embedding, 1 / folder.embedding_scale, 1.0)
    return Layout("eagle1", fields, names, factors=factors)


def eagle3(folder: Folder, fields: Fields) -> Layout:
    """`fields` are already in our layout. A norm takes out any scale of the embeddings."""
    names = our_names(folder)
    if not (fields | nested_fields(fields)).get(USES_TAPS, True):
        folder.refuse_taps()
        names.pop("fc.weight", None)  # vLLM skips it too.
    is_whole = fields.get("draft_vocab_size") in (None, fields.get("vocab_size"))
    if is_whole and "lm_head.weight" not in names:
        require(
            not (fields.get("tie_word_embeddings") and EMBEDDINGS in names),
            f"{folder.name} has tie_word_embeddings and no lm_head, which engines read differently",
        )
        fields = fields | {SHARED_OUTPUT: True}
    return Layout("eagle3", fields | ({TAPS_KEY: list(folder.taps)} if folder.taps else {}), names)
