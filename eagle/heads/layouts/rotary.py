"""Read a head whose RoPE is interleaved, which means that it rotates neighbouring channels.

GPT-J's RoPE pairs channel 2i with channel 2i + 1. Ours pairs channel i with i + head_dim / 2.
Attention does not depend on the order of the channels, so we get the same head by reordering the
channels of its queries and keys as it loads.
"""

import re
from dataclasses import replace

import torch
from torch import Tensor

from eagle.errors import require
from eagle.heads.block.config import LAYER_KEY
from eagle.heads.files import Fields
from eagle.heads.layouts.base import Folder, Layout
from eagle.heads.validation import ConfigKeys, OptionalSize, PositiveInteger

# Each of these config keys says how RoPE pairs channels. The table maps each key to the value that
# means "interleaved".
_PAIRING_KEYS = {"is_neox_style": False, "rope_interleaved": True, "rope_interleave": True}
# The `_PAIRING_KEYS` may also appear inside these nested objects of a config.
_NESTED_KEYS = ("dflash_config", "eagle_config", LAYER_KEY)
_QUERY_OR_KEY_TENSOR = re.compile(r".*\.self_attn\.[qk]_(proj|norm)\.(weight|bias)")


class _AttentionSizes(ConfigKeys):
    hidden_size: PositiveInteger
    """The width of the head's layers."""
    num_attention_heads: PositiveInteger
    """The number of attention heads in each layer."""
    head_dim: OptionalSize = None
    """The width of one attention head. By default it is hidden_size / num_attention_heads."""


def is_interleaved(fields: Fields) -> bool:
    """Return whether a config, or an object nested in it, says that its RoPE is interleaved."""
    if any(fields.get(key) is value for key, value in _PAIRING_KEYS.items()):
        return True
    nested_objects = [fields[key] for key in _NESTED_KEYS if isinstance(fields.get(key), dict)]
    return any(is_interleaved(nested) for nested in nested_objects)


def without_pairing_keys(fields: Fields) -> Fields:
    """Return a config without the keys that say how RoPE pairs channels, at any depth."""
    kept = {key: value for key, value in fields.items() if key not in _PAIRING_KEYS}
    for key in _NESTED_KEYS:
        if isinstance(kept.get(key), dict):
            kept[key] = without_pairing_keys(kept[key])
    return kept


def with_channels_reordered(layout: Layout, folder: Folder) -> Layout:
    """Return a layout that reads the rows of the query and key tensors in our order of channels."""
    layer_fields = layout.fields.get(LAYER_KEY, layout.fields)
    sizes = _AttentionSizes.read(layer_fields, folder.config_name)
    head_dim = sizes.head_dim
    if head_dim is None:
        head_dim = sizes.hidden_size // sizes.num_attention_heads

    rows = dict(layout.rows)
    for name, stored_name in layout.names.items():
        if _QUERY_OR_KEY_TENSOR.fullmatch(name):
            num_channels = folder.checkpoint.shapes[stored_name][0]
            require(
                head_dim % 2 == 0 and num_channels % head_dim == 0,
                f"{folder.name}: {stored_name} does not fit a head_dim of {head_dim}",
            )
            rows[name] = _even_then_odd(num_channels, head_dim)
    return replace(layout, rows=rows)


def _even_then_odd(num_channels: int, head_dim: int) -> Tensor:
    """Return the order that puts each attention head's even channels before its odd ones."""
    pairs = torch.arange(num_channels).view(-1, head_dim // 2, 2)
    return pairs.transpose(1, 2).flatten()
