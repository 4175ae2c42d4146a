"""The format "fp8", which DeepSeek, Qwen, GLM and Mistral publish.

A weight keeps its usual name and shape. Beside it lie its scales, usually one for each block of 128
by 128 weights.
"""

from functools import partial
from typing import Any

import torch

from eagle.errors import require
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.quantized.matrix import CodeType, QuantizedMatrix
from eagle.nn.quantized.stored import StoredMatrix, as_floats, for_each_row


def find_fp8(stored: Checkpoint, settings: dict[str, Any]) -> dict[str, StoredMatrix]:
    block = settings.get("weight_block_size") or []
    matrices = {}
    for name, shape in stored.shapes.items():
        scales_name = _scales_of(name, stored)
        if scales_name is None or len(shape) < 2 or stored.is_floating(name):
            continue
        # DeepSeek-V4's experts are four-bit floats, which are stored in pairs as int8.
        code_type: CodeType = "fp4" if stored.type_names.get(name) == "I8" else "fp8"
        if code_type == "fp4":
            shape = (*shape[:-1], 2 * shape[-1])
        read = partial(_read, stored, name, scales_name, code_type, shape, block)
        matrices[name] = StoredMatrix(shape, [name, scales_name], read)
    return matrices


def _scales_of(name: str, stored: Checkpoint) -> str | None:
    """Return the name of a tensor's scales. The weight is multiplied by them, despite the "inv"."""
    candidates = [f"{name}_scale_inv", f"{name}_scale"]
    module, _, attribute = name.rpartition(".")
    if attribute == "weight":
        candidates += [f"{module}.scale", f"{module}.qscale_weight"]
    return next((candidate for candidate in candidates if candidate in stored.shapes), None)


def _read(
    stored: Checkpoint,
    name: str,
    scales_name: str,
    code_type: CodeType,
    shape: tuple[int, ...],
    block: list[int],
) -> QuantizedMatrix:
    codes = stored.read(name)
    if code_type == "fp4":
        block = []  # The config's block size describes only the FP8 weights.
    else:
        require(codes.dtype == torch.float8_e4m3fn, f"it has the type {codes.dtype}, not E4M3")
    scales, group_size = for_each_row(as_floats(stored.read(scales_name)), shape, block)
    return QuantizedMatrix(code_type, codes.view(torch.uint8), scales, group_size)
