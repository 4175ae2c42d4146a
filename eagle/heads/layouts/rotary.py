"""Read a head whose RoPE turns neighbouring channels, as GPT-J's does.

Our RoPE pairs channel i with channel i + head_dim / 2. Attention does not depend on the order of
the channels, so reordering those of the queries and the keys gives the same head.
"""

import re
from dataclasses import replace

import torch

from eagle.errors import require
from eagle.heads.base import Fields, positive_integer
from eagle.heads.block.config import LAYER
from eagle.heads.layouts.base import Folder, Layout

_INTERLEAVED = {"is_neox_style": False, "rope_interleaved": True, "rope_interleave": True}
_NESTED = ("dflash_config", "eagle_config", LAYER)
_TURNED = re.compile(r".*\.self_attn\.[qk]_(proj|norm)\.(weight|bias)")


def without_style(fields: Fields) -> tuple[Fields, bool]:
    """Return a config without the keys that say how channels pair, and what those keys said."""
    is_interleaved = any(fields.get(key) is value for key, value in _INTERLEAVED.items())
    kept = {key: value for key, value in fields.items() if key not in _INTERLEAVED}
    for key in _NESTED:
        if isinstance(kept.get(key), dict):
            kept[key], says_so = without_style(kept[key])
            is_interleaved |= says_so
    return kept, is_interleaved


def in_halves(layout: Layout, folder: Folder) -> Layout:
    layer, source = layout.fields.get(LAYER, layout.fields), folder.name
    hidden, heads = (
        positive_integer(layer, k, source) for k in ("hidden_size", "num_attention_heads")
    )
    head_dim, rows = layer.get("head_dim") or hidden // heads, dict(layout.rows)
    for ours in filter(_TURNED.fullmatch, layout.names):
        (height, *_) = folder.checkpoint.shapes[layout.names[ours]]
        require(
            type(head_dim) is int and head_dim % 2 == 0 and height % head_dim == 0,
            f"{source}: {layout.names[ours]} does not fit a head_dim of {head_dim}",
        )
        rows[ours] = torch.arange(height).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
    return replace(layout, rows=rows)
