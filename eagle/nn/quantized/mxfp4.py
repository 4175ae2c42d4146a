"""The format "mxfp4", in which gpt-oss stores its experts.

`NAME_blocks` [experts, outputs, groups, 16] holds groups of 32 four-bit floats, and `NAME_scales`
holds a power of two for each group. The unquantized `NAME` is [experts, inputs, outputs].
"""

from functools import partial
from typing import Any

import torch

from eagle.errors import require
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.quantized.matrix import QuantizedMatrix
from eagle.nn.quantized.stored import StoredMatrix, as_floats

_GROUP_SIZE = 32


def find_mxfp4(stored: Checkpoint, settings: dict[str, Any]) -> dict[str, StoredMatrix]:
    matrices = {}
    for blocks_name, shape in stored.shapes.items():
        if not blocks_name.endswith("_blocks") or len(shape) != 4:
            continue
        name = blocks_name.removesuffix("_blocks")
        parts = [blocks_name, f"{name}_scales"]
        experts, outputs, groups, _ = shape
        matrices[name] = StoredMatrix(
            (experts, groups * _GROUP_SIZE, outputs),
            parts,
            partial(_read, stored, *parts),
            is_transposed=True,
        )
    return matrices


def _read(stored: Checkpoint, blocks_name: str, scales_name: str) -> QuantizedMatrix:
    blocks = stored.read(blocks_name)
    require(blocks.dtype == torch.uint8, f"its blocks have the type {blocks.dtype}, not bytes")
    scales = as_floats(stored.read(scales_name))
    return QuantizedMatrix("fp4", blocks.flatten(-2), scales, _GROUP_SIZE)
