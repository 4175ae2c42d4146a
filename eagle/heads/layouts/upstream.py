"""Read EAGLE-1 and EAGLE-3 heads in the file layout of upstream, the original EAGLE repository.

No key of upstream's config identifies it, so a head is recognized by the names of its tensors. Our
layout and several servers' layouts extend upstream's layout. Their readers translate the config,
and then finish with `eagle1_layout` or `eagle3_layout`.

The *taps* are the target's inner layers whose hidden states an EAGLE-3 head reads. The user can
override them with --taps.
"""

import re

import torch

from eagle.errors import require
from eagle.heads.eagle.config import nested_fields
from eagle.heads.eagle.eagle3 import TAPS_KEY, USES_TAPS_KEY
from eagle.heads.eagle.peagle import MASK_HIDDEN
from eagle.heads.files import EMBEDDINGS, Fields
from eagle.heads.layouts.base import Folder, Layout, stored_names

_ARCHITECTURE = re.compile("ForCausalLM|^(eagle|llama)", re.IGNORECASE)
_RENAMES = {
    r"(?:midlayer|transformer)\.(.*)": r"layers.0.\1",
    r"fusion_fc\.(.*)": r"fc.\1",
    r"aux_norm_low\.weight": "fc_norm.0.weight",
    r"aux_norm_mid\.weight": "fc_norm.1.weight",
    r"aux_norm_high\.weight": "fc_norm.2.weight",
}


def read(folder: Folder) -> Layout | None:
    """Return the layout of an EAGLE-1 or EAGLE-3 head, or None if the folder holds neither."""
    if not has_eagle_architecture(folder):
        return None
    if _has_eagle3_tensors(folder):
        return eagle3_layout(folder, eagle3_fields(folder))
    if not _has_eagle1_tensors(folder):
        return None

    fields = dict(folder.fields)
    if not folder.is_ours:
        fields["model_type"] = "llama"  # Upstream builds a Llama layer whatever the config says.
    # Upstream ignores head_dim, and derives it from the hidden size. We build our own EAGLE-1 heads
    # by the same rule, so that upstream can load them.
    fields["head_dim"] = None
    return eagle1_layout(folder, fields)


def has_eagle_architecture(folder: Folder) -> bool:
    """Return whether every class under the config's `architectures` could be an EAGLE head's."""
    return folder.is_ours or all(_ARCHITECTURE.search(name) for name in folder.architectures)


def eagle3_fields(folder: Folder) -> Fields:
    """Return an EAGLE-3 head's config, with the type and the number of its layers corrected.

    Upstream ignores both and builds one Llama layer, so a config may wrongly have the target's
    values. `num_hidden_layers` is kept only if some tensor's name starts with `layers.`, as in a
    head that really has several layers.
    """
    if folder.is_ours:
        return folder.fields
    fields = folder.fields | {"model_type": "llama"}
    if not any(name.startswith("layers.") for name in folder.checkpoint.shapes):
        fields["num_hidden_layers"] = 1
    return fields


def eagle1_layout(folder: Folder, fields: Fields) -> Layout:
    """Return the layout of an EAGLE-1 head, whose `fields` are already in our layout."""
    folder.refuse_taps()  # EAGLE-1 reads only the last hidden state, so --taps is an error.
    names = _our_tensor_names(folder)

    # Some targets scale their embeddings, but this head was trained on unscaled embeddings. The
    # first half of the columns of `fc.weight` read the embedding, so they are divided by the scale.
    factors = {}
    reads_scaled_embeddings = folder.embedding_scale != 1 and EMBEDDINGS not in names
    if reads_scaled_embeddings and "fc.weight" in names:
        num_columns = folder.checkpoint.shapes[names["fc.weight"]][-1]
        reads_embedding = torch.arange(num_columns) < num_columns // 2
        factors["fc.weight"] = torch.where(reads_embedding, 1 / folder.embedding_scale, 1.0)
    return Layout("eagle1", fields, names, factors=factors)


def eagle3_layout(folder: Folder, fields: Fields) -> Layout:
    """Return the layout of an EAGLE-3 or P-EAGLE head, whose `fields` are already ours.

    Unlike `eagle1_layout`, this rescales no weights for a target that scales its embeddings.
    EAGLE-3 normalizes the embeddings first, so their scale does not matter.
    """
    fields = dict(fields)
    names = _our_tensor_names(folder)

    uses_taps = (fields | nested_fields(fields)).get(USES_TAPS_KEY, True)
    if not uses_taps:
        folder.refuse_taps()  # The head reads only the last hidden state, so --taps is an error.
        names.pop("fc.weight", None)  # A head without taps may still store fc. vLLM skips it too.

    drafts_every_token = fields.get("draft_vocab_size") in (None, fields.get("vocab_size"))
    if drafts_every_token and "lm_head.weight" not in names:
        # A head without an output layer uses the target's. But if it has an embedding table and
        # sets `tie_word_embeddings`, that table could be meant instead. Engines disagree on this.
        require(
            not (fields.get("tie_word_embeddings") and EMBEDDINGS in names),
            f"{folder.name} has tie_word_embeddings and no lm_head, which engines read differently",
        )
        fields["target_lm_head"] = True

    if folder.taps:
        fields[TAPS_KEY] = list(folder.taps)
    if MASK_HIDDEN not in names:
        return Layout("eagle3", fields, names)

    # Only a P-EAGLE head has this vector. Projects store it with different numbers of axes.
    tensors = {}
    if len(folder.checkpoint.shapes[names[MASK_HIDDEN]]) != 3:
        tensors[MASK_HIDDEN] = folder.checkpoint.read(names.pop(MASK_HIDDEN)).reshape(1, 1, -1)
    return Layout("peagle", fields, names, tensors=tensors)


def _has_eagle3_tensors(folder: Folder) -> bool:
    """Return whether the folder has a tensor that only an EAGLE-3 head has.

    Either of two tensors is enough. A damaged head that lacks one of them is then still recognized,
    and its error names the missing tensor.
    """
    # The first test needs the name in the file. We rename `midlayer` to `layers.0`, which an
    # EAGLE-1 head has too.
    has_midlayer = "midlayer.mlp.up_proj.weight" in folder.checkpoint.shapes
    return has_midlayer or "layers.0.hidden_norm.weight" in _our_tensor_names(folder)


def _has_eagle1_tensors(folder: Folder) -> bool:
    names = _our_tensor_names(folder)
    return "fc.weight" in names or "layers.0.mlp.up_proj.weight" in names


def _our_tensor_names(folder: Folder) -> dict[str, str]:
    """Map our name for each tensor to its name in the file. Refuse a whole language model."""
    require(
        not any(name.startswith("model.") for name in folder.checkpoint.shapes),
        f"{folder.name} is a language model, not a head; give it as --base-model-path",
    )
    return stored_names(folder, _RENAMES)
