"""Read Medusa's own layouts and vLLM's, and write vLLM's."""

import logging
import re
from collections.abc import Mapping

from torch import Tensor

from eagle.errors import require
from eagle.heads.base import HeadFiles, positive_integer
from eagle.heads.layouts.base import Export, Folder, Layout, matrix_shape, renamed
from eagle.heads.medusa import TOKEN_MAP, MedusaConfig
from eagle.options import MAX_LEVELS

_OUR_NAMES = {
    r"(\d+)\.(\d+)\.linear\.(weight|bias)": r"blocks.\1.layers.\2.\3",
    r"(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
    r"lm_head\.weight": "lm_heads.0.weight",
}


def read(folder: Folder) -> Layout | None:
    """The sizes come from the tensors, because some published configs miscount the heads."""
    fields, checkpoint, source = folder.fields, folder.checkpoint, folder.name
    if fields.get("model_type") != "medusa" and "medusa_num_heads" not in fields:
        return None
    folder.refuse_taps()
    names = renamed(folder, _OUR_NAMES)
    shapes = {ours: checkpoint.shapes[stored] for ours, stored in names.items()}
    outputs, hidden = matrix_shape(shapes, "lm_heads.0.weight", source)
    levels = _count(shapes, r"(?:blocks|lm_heads)\.(\d+)\..*")
    tied = levels > _count(shapes, r"lm_heads\.(\d+)\..*") == 1 and (
        names["lm_heads.0.weight"].endswith("lm_head.weight") or fields.get("original_lm_head")
    )
    vocab, ids, rows = outputs, None, {}
    if TOKEN_MAP in names:
        vocab = positive_integer(fields, "vocab_size", source)
        ids, order = _read_token_map(checkpoint.read(names.pop(TOKEN_MAP)), vocab, source)
        # An output layer is stored either whole, or cut down in the order of the map.
        by_height = {vocab: ids, len(ids): order}
        layers = {name: shape for name, shape in shapes.items() if name.startswith("lm_heads.")}
        rows = {
            n: by_height[size[0]] for n, size in layers.items() if size and size[0] in by_height
        }
    config = MedusaConfig(
        vocab_size=vocab,
        target_hidden_size=hidden,
        draft_vocab_size=vocab if ids is None else len(ids),
        levels=levels,
        blocks=_count(shapes, r"blocks\.\d+\.layers\.(\d+)\..*"),
        bias=any(name.endswith(".bias") for name in shapes),
        tied=bool(tied),
    )
    return Layout("medusa", config.fields(), names, ids, rows)


def write(head: Export) -> HeadFiles:
    logging.getLogger(__name__).warning("0.32 is the last version of vLLM that runs Medusa")
    return head.files


def _read_token_map(stored: Tensor, vocab: int, source: str) -> tuple[Tensor, Tensor]:
    """Return the ids in ascending order, and the place of each in the stored map."""
    require(stored.dim() == 1, f"{source}: {TOKEN_MAP} must be a list of token ids")
    ids, order = stored.long().sort()
    require(
        len(ids) and ids[0] >= 0 and ids[-1] < vocab and (ids.diff() > 0).all(),
        f"{source}: {TOKEN_MAP} must hold distinct ids of the vocabulary",
    )
    return ids, order


def _count(shapes: Mapping[str, object], pattern: str) -> int:
    numbers = (int(match[1]) for name in shapes if (match := re.fullmatch(pattern, name)))
    return min(max(numbers, default=-1) + 1, MAX_LEVELS)
