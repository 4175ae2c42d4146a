"""Read Medusa's own layouts and vLLM's, and write vLLM's.

The sizes are taken from the tensors, because some published configs miscount the levels.

A head may draft only some of the target's tokens. Its file then has a *token map*, a tensor that
lists the ids of those tokens in any order. We keep the ids in ascending order.
"""

import logging
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from eagle.errors import require
from eagle.heads.files import HeadFiles, Tensors
from eagle.heads.layouts.base import Export, Folder, Layout, matrix_shape, stored_names
from eagle.heads.medusa import TOKEN_MAP, MedusaConfig
from eagle.heads.validation import ConfigKeys, PositiveInteger
from eagle.options import MAX_LEVELS

# In Medusa's own files, a tensor's name begins with LEVEL.INDEX. The index counts that level's
# residual blocks, and then its output layer.
_RENAMES = {
    r"(\d+)\.(\d+)\.linear\.(weight|bias)": r"blocks.\1.layers.\2.\3",
    r"(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
    r"lm_head\.weight": "lm_heads.0.weight",
}
_log = logging.getLogger(__name__)


class _VocabularyKeys(ConfigKeys):
    vocab_size: PositiveInteger
    """The size of the target's vocabulary, of which token_map lists a part."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of a Medusa head, or None for any other folder."""
    if folder.fields.get("model_type") != "medusa" and "medusa_num_heads" not in folder.fields:
        return None
    # --taps chooses inner layers of the target, but Medusa reads only the last hidden state.
    folder.refuse_taps()
    names = stored_names(folder, _RENAMES)
    shapes = {name: folder.checkpoint.shapes[stored] for name, stored in names.items()}
    vocab_size, hidden_size = matrix_shape(shapes, "lm_heads.0.weight", folder.name)
    levels = _count_numbered(names, r"(?:blocks|lm_heads)\.(\d+)\..*")

    vocabulary = None
    rows_to_read: Tensors = {}
    if TOKEN_MAP in names:
        # The output layer may now cover only the mapped tokens, so its shape no longer gives the
        # target's vocabulary size. Its rows must also be read in the order of the sorted ids.
        vocab_size = _VocabularyKeys.read(folder.fields, folder.config_name).vocab_size
        token_map = folder.checkpoint.read(names.pop(TOKEN_MAP))
        vocabulary, indices_in_map = _sort_token_map(token_map, vocab_size, folder.name)
        rows_to_read = _output_rows(shapes, vocab_size, vocabulary, indices_in_map)

    config = MedusaConfig(
        vocab_size=vocab_size,
        target_hidden_size=hidden_size,
        draft_vocab_size=vocab_size if vocabulary is None else len(vocabulary),
        levels=levels,
        blocks=_count_numbered(names, r"blocks\.\d+\.layers\.(\d+)\..*"),
        bias=any(name.endswith(".bias") for name in names),
        tied=_shares_output_layer(folder, names, levels),
    )
    return Layout("medusa", config.fields(), names, vocabulary, rows_to_read)


def write(head: Export) -> HeadFiles:
    """Return the head unchanged, because we store it in vLLM's layout."""
    _log.warning("0.32 is the last version of vLLM that runs Medusa")
    return head.files


def _shares_output_layer(folder: Folder, names: Mapping[str, str], levels: int) -> bool:
    """Return whether several levels are meant to share the file's only output layer.

    They do only if that layer is named `lm_head`, or the config sets `original_lm_head`. Otherwise
    the file is incomplete, and lacks the other levels' output layers. `names` maps our name for
    each tensor to its name in the file.
    """
    num_output_layers = _count_numbered(names, r"lm_heads\.(\d+)\..*")
    if levels == 1 or num_output_layers != 1:
        return False
    name_in_file = names["lm_heads.0.weight"]
    has_shared_name = name_in_file.endswith("lm_head.weight")
    return has_shared_name or bool(folder.fields.get("original_lm_head"))


def _sort_token_map(token_map: Tensor, vocab_size: int, source: str) -> tuple[Tensor, Tensor]:
    """Return the map's ids in ascending order, and the index of each in the stored map."""
    require(token_map.dim() == 1, f"{source}: {TOKEN_MAP} must be a list of token ids")
    ids, indices_in_map = token_map.long().sort()
    require(
        len(ids) > 0 and ids[0] >= 0 and ids[-1] < vocab_size and (ids.diff() > 0).all(),
        f"{source}: {TOKEN_MAP} must hold distinct ids of the vocabulary",
    )
    return ids, indices_in_map


def _output_rows(
    shapes: Mapping[str, tuple[int, ...]], vocab_size: int, ids: Tensor, indices_in_map: Tensor
) -> Tensors:
    """Return, for each output layer, which of its stored rows to read for the tokens `ids`.

    `ids` are the token map's ids in ascending order. `indices_in_map` says where each of them
    stands in the stored map.

    A stored layer has either one row for each entry of the token map, in the map's order, or one
    row for each token of the vocabulary. A layer with any other number of rows is skipped here, and
    fails the check of shapes later.
    """
    rows = {}
    for name, shape in shapes.items():
        if not name.startswith("lm_heads.") or not shape:
            continue
        if shape[0] == len(ids):
            rows[name] = indices_in_map
        elif shape[0] == vocab_size:
            rows[name] = ids
    return rows


def _count_numbered(names: Iterable[str], pattern: str) -> int:
    """Return 1 plus the highest index that `pattern` captures in `names`, or 0 if none matches.

    The count is capped, so that one damaged name cannot make us build a huge head.
    """
    count = 0
    for name in names:
        match = re.fullmatch(pattern, name)
        if match:
            count = max(count, int(match[1]) + 1)
    return min(count, MAX_LEVELS)
