"""Random quantized matrices, and their weights computed the slow and obvious way."""

import math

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
