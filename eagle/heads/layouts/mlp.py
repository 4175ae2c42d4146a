"""Read the published layouts of the MLP speculator, and write vLLM's."""

import logging
import re
from typing import Annotated

from pydantic import Field, StrictInt

from eagle.heads.files import HeadFiles
from eagle.heads.layouts.base import Export, Folder, Layout, matrix_shape, stored_names
from eagle.heads.mlp import MlpConfig
from eagle.heads.validation import ConfigKeys, Switch, must_be
from eagle.options import MAX_LEVELS

_RENAMES = {r"head\.(\d+)\.weight": r"lm_heads.\1.weight"}
_log = logging.getLogger(__name__)


class _MlpKeys(ConfigKeys):
    """The keys of a published MLP speculator that its tensors' shapes do not show."""

    n_predict: Annotated[
        StrictInt, Field(gt=0, le=MAX_LEVELS), must_be(f"an integer from 1 to {MAX_LEVELS}")
    ]
    """The number of levels that the head drafts."""
    tie_weights: Switch = False
    """Whether the levels share their weights."""
    scale_input: Switch = False
    """Whether the target's last hidden state is normalized first."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of an MLP speculator, or None for any other folder."""
    if folder.fields.get("model_type") != "mlp_speculator":
        return None
    # --taps chooses inner layers of the target, but this head reads only the last hidden state.
    folder.refuse_taps()
    names = stored_names(folder, _RENAMES)
    keys = _MlpKeys.read(folder.fields, folder.config_name)
    if keys.tie_weights:
        names = _one_copy_of_each(names)

    shapes = {name: folder.checkpoint.shapes[stored] for name, stored in names.items()}
    vocab_size, state_width = matrix_shape(shapes, "lm_heads.0.weight", folder.name)
    _, target_hidden_size = matrix_shape(shapes, "proj.0.weight", folder.name)
    config = MlpConfig(
        vocab_size=vocab_size,
        target_hidden_size=target_hidden_size,
        draft_vocab_size=vocab_size,
        levels=keys.n_predict,
        intermediate_size=state_width,
        tied=keys.tie_weights,
        scale_input=keys.scale_input,
    )
    return Layout("mlp", config.fields(), names)


def _one_copy_of_each(names: dict[str, str]) -> dict[str, str]:
    """For a head whose levels share their weights, keep one stored copy of each tensor.

    `names` and the result map our name for a tensor to its name in the file. The file may hold a
    copy for every level, or for any one. The kept copy is named after the first level that uses it.
    """
    kept: dict[str, str] = {}
    for name in sorted(names):
        # Level 0 never shares its projection, so the shared projection is first used at level 1.
        is_shared_projection = name.startswith("proj.") and name != "proj.0.weight"
        first_level = "1" if is_shared_projection else "0"
        first_name = re.sub(r"\d+", first_level, name, count=1)
        kept.setdefault(first_name, names[name])
    return kept


def write(head: Export) -> HeadFiles:
    """Return the head unchanged, because we store it in vLLM's layout."""
    _log.warning("0.9.2 is the last version of vLLM that runs this head")
    return head.files
