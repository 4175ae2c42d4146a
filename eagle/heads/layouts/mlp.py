"""Read the published layouts of the MLP speculator, and write vLLM's."""

import logging
import re

from eagle.errors import require
from eagle.heads.base import HeadFiles, positive_integer
from eagle.heads.layouts.base import Export, Folder, Layout, matrix_shape, renamed
from eagle.heads.mlp import MlpConfig
from eagle.options import MAX_LEVELS

_OUR_NAMES = {r"head\.(\d+)\.weight": r"lm_heads.\1.weight"}


def read(folder: Folder) -> Layout | None:
    fields, checkpoint, source = folder.fields, folder.checkpoint, folder.name
    if fields.get("model_type") != "mlp_speculator":
        return None
    folder.refuse_taps()
    names = renamed(folder, _OUR_NAMES)
    levels, tied = positive_integer(fields, "n_predict", source), fields.get("tie_weights")
    require(levels <= MAX_LEVELS, f"{source}: n_predict must be at most {MAX_LEVELS}")
    if tied:  # A file may hold any one copy of a shared tensor, or all of its copies.
        copies, names = names, {}
        for ours in sorted(copies):
            first = "1" if ours.startswith("proj.") and ours != "proj.0.weight" else "0"
            names.setdefault(re.sub(r"\d+", first, ours, count=1), copies[ours])
    shapes = {ours: checkpoint.shapes[stored] for ours, stored in names.items()}
    vocab, width = matrix_shape(shapes, "lm_heads.0.weight", source)
    config = MlpConfig(
        vocab_size=vocab,
        target_hidden_size=matrix_shape(shapes, "proj.0.weight", source)[1],
        draft_vocab_size=vocab,
        levels=levels,
        intermediate_size=width,
        tied=bool(tied),
        scale_input=bool(fields.get("scale_input")),
    )
    return Layout("mlp", config.fields(), names)


def write(head: Export) -> HeadFiles:
    logging.getLogger(__name__).warning("0.9.2 is the last version of vLLM that runs this head")
    return head.files
