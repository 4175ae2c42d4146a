"""Multiply by a `QuantizedMatrix`, whose weights are dequantized in the GPU's registers.

Each weight is computed in float32 and rounded to the inputs' type, just as a dequantized model
would hold it. The inputs are not rounded. So the result differs from that model's only in the order
in which the products are added, while a quarter or half as many bytes are read.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device
from eagle.nn.quantized.matrix import QuantizedMatrix

_TILE_ROWS = 64  # A program computes this many outputs.
_TILE_COLUMNS = 128  # It reads this many inputs in each step of its loop.
_MIN_TILE_TOKENS = 16
_MAX_TILE_TOKENS = 64
# A matrix with few rows gives too few programs to keep a GPU busy. Its columns are then split among
# programs too, until there are about this many.
_WANTED_PROGRAMS = 512
_MIN_STEPS_IN_A_SPLIT = 4
_STAGES = 3
_SUMMED_AT_ONCE = 256


class Routing(NamedTuple):
    """Which rows of the result each expert computes."""

    order: Tensor  # This lists the rows, sorted by their expert.
    bounds: Tensor  # Expert e has the rows `order[bounds[e] : bounds[e + 1]]`.
    rows_per_input: int  # This many consecutive rows of the result read the same input.


@on_its_device
def multiply(inputs: Tensor, matrix: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    """Return `inputs @ matrix.T + bias`, for contiguous `inputs` [tokens, columns]."""
    tokens = len(inputs)
    rows, columns = matrix.shape
    row_tiles = triton.cdiv(rows, _TILE_ROWS)
    steps = triton.cdiv(columns, _TILE_COLUMNS)
    # The splits do not depend on the tokens, so a token's products are always added in one order.
    splits = max(1, min(_WANTED_PROGRAMS // row_tiles, steps // _MIN_STEPS_IN_A_SPLIT))
    steps_in_a_split = triton.cdiv(steps, splits)
    splits = triton.cdiv(steps, steps_in_a_split)

    out = inputs.new_empty(tokens, rows)
    sums = out if splits == 1 else inputs.new_empty(splits, tokens, rows, dtype=torch.float32)
    tile_tokens = _tile_tokens(tokens, inputs.dtype)
    _multiply[row_tiles, triton.cdiv(tokens, tile_tokens), splits](
        inputs,
        sums,
        bias if splits == 1 else None,
        order=None,
        bounds=None,
        tokens=tokens,
        ROWS_PER_INPUT=1,
        STEPS=steps_in_a_split,
        TILE_TOKENS=tile_tokens,
        **_matrix_arguments(matrix, inputs.dtype),
    )
    if splits > 1:
        grid = (triton.cdiv(out.numel(), _SUMMED_AT_ONCE),)
        _add_splits[grid](sums, out, bias, out.numel(), rows, splits, _SUMMED_AT_ONCE)
    return out


@on_its_device
def multiply_by_experts(
    inputs: Tensor, matrices: QuantizedMatrix, bias: Tensor | None, routing: Routing
) -> Tensor:
    """Return a row for each choice of an expert. An expert that nobody chose is not read."""
    experts, rows, columns = matrices.shape
    choices = len(routing.order)
    out = inputs.new_empty(choices, rows)
    _multiply[triton.cdiv(rows, _TILE_ROWS), experts](
        inputs,
        out,
        bias,
        order=routing.order,
        bounds=routing.bounds,
        tokens=choices,
        ROWS_PER_INPUT=routing.rows_per_input,
        STEPS=triton.cdiv(columns, _TILE_COLUMNS),
        TILE_TOKENS=_tile_tokens(2 * choices // experts, inputs.dtype),
        **_matrix_arguments(matrices, inputs.dtype),
    )
    return out


@on_its_device
def dequantize(like: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Return a matrix's weights in the type of `like`, in the order of its stored columns."""
    rows, columns = matrix.shape
    out = like.new_empty(rows, columns)
    grid = (triton.cdiv(rows, _TILE_ROWS), triton.cdiv(columns, _TILE_COLUMNS))
    _dequantize[grid](out, **_matrix_arguments(matrix, like.dtype))
    return out


def _tile_tokens(tokens: int, dtype: torch.dtype) -> int:
    most = _MAX_TILE_TOKENS // 2 if dtype == torch.float32 else _MAX_TILE_TOKENS
    return min(most, max(_MIN_TILE_TOKENS, triton.next_power_of_2(tokens)))


def _matrix_arguments(matrix: QuantizedMatrix, dtype: torch.dtype) -> dict[str, Any]:
    rows, columns = matrix.shape[-2:]
    has_one_group = matrix.group_size >= columns
    return {
        "codes": matrix.codes,
        "scales": matrix.scales,
        "offsets": matrix.offsets,
        "ROWS": rows,
        "COLUMNS": columns,
        "CODE_TYPE": matrix.code_type,
        "GROUP_SIZE": matrix.group_size,
        "RUN": _TILE_COLUMNS if has_one_group else math.gcd(matrix.group_size, _TILE_COLUMNS),
        "TILE_ROWS": _TILE_ROWS,
        "TILE_COLUMNS": _TILE_COLUMNS,
        # Tiles of float32 are twice as large, and fewer of them fit in shared memory.
        "num_stages": 2 if dtype == torch.float32 else _STAGES,
    }


@triton.jit
def _values_of(codes: tl.tensor, CODE_TYPE: tl.constexpr) -> tl.tensor:
    """Return the numbers that some codes stand for, in float32.

    The codes' bits are moved into a float, which is much faster than a conversion.
    """
    if CODE_TYPE == "int4":
        # The float with these high bits is 2**23 plus the integer in its low bits.
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 8)
    elif CODE_TYPE == "int8":
        # Flipping the sign bit adds 128.
        values = (codes.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2**23 + 128)
    elif CODE_TYPE == "fp8":
        # A small float's bits also fit a float16, whose exponent has a larger bias.
        bits = codes.to(tl.uint16)
        half = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 2**8
    else:
        bits = codes.to(tl.uint16)
        half = (bits & 0x8) << 12 | (bits & 0x7) << 9
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 2**14
    return values


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return the float32 weights of `rows`, from `first_column` on.

    Within the tile, each RUN consecutive columns lie in one group.
    """
    if CODE_TYPE == "int4" or CODE_TYPE == "fp4":
        places = first_column // 2 + tl.arange(0, TILE_COLUMNS // 2)
        pairs = tl.load(
            codes + rows[:, None] * (COLUMNS // 2) + places, mask=places < COLUMNS // 2, other=0
        )
        values = tl.interleave(
            _values_of(pairs & 0xF, CODE_TYPE), _values_of(pairs >> 4, CODE_TYPE)
        )
    else:
        places = first_column + tl.arange(0, TILE_COLUMNS)
        singles = tl.load(codes + rows[:, None] * COLUMNS + places, mask=places < COLUMNS, other=0)
        values = _values_of(singles, CODE_TYPE)

    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    RUNS: tl.constexpr = TILE_COLUMNS // RUN
    groups = tl.minimum((first_column + tl.arange(0, RUNS) * RUN) // GROUP_SIZE, GROUPS - 1)
    per_group = rows[:, None] * GROUPS + groups
    weights = tl.reshape(values, (TILE_ROWS, RUNS, RUN))
    weights *= tl.load(scales + per_group).to(tl.float32)[:, :, None]
    if offsets is not None:
        weights += tl.load(offsets + per_group).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (TILE_ROWS, TILE_COLUMNS))


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    inputs: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    STEPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The grid is [tiles of rows, tiles of tokens or experts, splits of the columns]."""
    outputs = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    split = tl.program_id(2)
    rows = tl.minimum(outputs, ROWS - 1).to(tl.int64)
    if order is None:
        first = tl.program_id(1) * TILE_TOKENS
        end = tl.minimum(first + TILE_TOKENS, tokens)
    else:
        expert = tl.program_id(1)
        first = tl.load(bounds + expert)
        end = tl.load(bounds + expert + 1)
        rows += expert * ROWS

    while first < end:
        token_ids = first + tl.arange(0, TILE_TOKENS)
        is_token = token_ids < end
        if order is not None:
            token_ids = tl.load(order + token_ids, mask=is_token, other=0)
        token_inputs = inputs + (token_ids // ROWS_PER_INPUT).to(tl.int64) * COLUMNS

        # The weights are the left factor, which a tensor core can take straight from registers.
        sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
        for step in range(STEPS):
            first_column = (split * STEPS + step) * TILE_COLUMNS
            columns = first_column + tl.arange(0, TILE_COLUMNS)
            is_input = (columns < COLUMNS)[:, None] & is_token
            right = tl.load(token_inputs + columns[:, None], mask=is_input, other=0)
            left = _load_weights(
                codes,
                scales,
                offsets,
                rows,
                first_column,
                COLUMNS,
                CODE_TYPE,
                GROUP_SIZE,
                RUN,
                TILE_ROWS,
                TILE_COLUMNS,
            )
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")

        if bias is not None:
            sums += tl.load(bias + rows).to(tl.float32)[:, None]
        places = (split * tokens + token_ids).to(tl.int64) * ROWS + outputs[:, None]
        tl.store(out + places, sums, mask=(outputs < ROWS)[:, None] & is_token)
        first += TILE_TOKENS


@triton.jit(do_not_specialize=["size"])
def _add_splits(
    sums: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * size + places, mask=places < size, other=0)
    if bias is not None:
        total += tl.load(bias + places % ROWS).to(tl.float32)
    tl.store(out + places, total, mask=places < size)


@triton.jit
def _dequantize(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.minimum(outputs, ROWS - 1).to(tl.int64)
    first_column = tl.program_id(1) * TILE_COLUMNS
    weights = _load_weights(
        codes,
        scales,
        offsets,
        rows,
        first_column,
        COLUMNS,
        CODE_TYPE,
        GROUP_SIZE,
        RUN,
        TILE_ROWS,
        TILE_COLUMNS,
    )
    columns = first_column + tl.arange(0, TILE_COLUMNS)
    is_weight = (outputs < ROWS)[:, None] & (columns < COLUMNS)
    tl.store(out + rows[:, None] * COLUMNS + columns, weights, mask=is_weight)
