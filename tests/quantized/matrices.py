"""Random quantized matrices, and their weights computed the slow and obvious way."""

import math

import gguf
import numpy as np
import torch
from hypothesis import strategies as st

from eagle.nn.quantized.matrix import QuantizedMatrix

CODE_TYPES = ["int4", "int8", "fp4", "fp8"]
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALE_DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def random_matrix(code_type, shape, group_size, dtype=torch.float16, offsets=False, shuffled=False):
    *rows, columns = shape
    row_bytes = columns // 2 if "4" in code_type else columns
    codes = torch.randint(256, (*rows, row_bytes), dtype=torch.uint8)
    if code_type == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # This is the code of NaN.
    per_group = (*rows, math.ceil(columns / group_size))
    size = 0.02 if "4" in code_type else 0.001
    return QuantizedMatrix(
        code_type,
        codes,
        (size * torch.randn(per_group)).to(dtype),
        group_size,
        0.02 * torch.randn(per_group) if offsets else None,
        torch.randperm(columns) if shuffled else None,
    )


def weights_of(matrix):
    codes = matrix.codes.cpu()
    columns = torch.arange(matrix.shape[-1])
    if matrix.bits == 4:
        nibbles = codes.long()[..., columns // 2] >> (columns % 2 * 4) & 15
        values = nibbles - 8.0 if matrix.code_type == "int4" else FP4_VALUES[nibbles]
    else:
        dtype = torch.int8 if matrix.code_type == "int8" else torch.float8_e4m3fn
        values = codes.view(dtype).float()
    weights = values * matrix.scales.cpu()[..., columns // matrix.group_size].float()
    if matrix.offsets is not None:
        weights += matrix.offsets.cpu()[..., columns // matrix.group_size]
    if matrix.column_order is None:
        return weights
    return weights[..., matrix.column_order.cpu().argsort()]


# These are the places of each type's float16 scales within a block.
_FLOAT16_PLACES = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
_UNITS = {"Q4_K": 6e-4, "Q5_K": 3e-4, "Q6_K": 1e-4, "Q8_0": 2e-3, "IQ4_NL": 2e-3}


def random_blocks(ggml_type, shape):
    """Return the bytes of a GGUF tensor with random codes, whose weights are about 0.1 in size."""
    weights_per_block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = math.prod(shape) // weights_per_block
    blocks = torch.randint(256, (count, block_bytes), dtype=torch.uint8).numpy()
    for place in _FLOAT16_PLACES.get(ggml_type.name, [0]):
        scales = _UNITS.get(ggml_type.name, 0.02) * torch.randn(count, 1)
        blocks[:, place : place + 2] = scales.half().numpy().view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
