"""Dequantize an 8-bit matrix, by multiplying each of its numbers by the scale that covers it.

A quantized checkpoint stores one scale for a whole matrix, for each row, or for each block. A
matrix need not fill its last block: DeepSeek has one of 576 rows, in five blocks of 128. So the
size of a block comes from the config, and cannot be derived from the number of scales.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from eagle.errors import require


def expand_partial_blocks(scales: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Expand `scales` so that each of them covers equally many numbers of a matrix of `shape`.

    `block` holds a block's height and width. Only an axis whose last block is partial changes.
    Along that axis, each scale is repeated for every row or column of its block, and the repeats
    beyond the matrix's edge are cut off.
    """
    if scales.dim() < 2:
        return scales
    for axis, block_size in zip((-2, -1), block, strict=False):
        length = shape[axis]
        has_scale_per_block = scales.shape[axis] == math.ceil(length / block_size)
        if has_scale_per_block and length % block_size != 0:
            scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, length)
    return scales


def scaled(weight: Tensor, scales: Tensor, block: Sequence[int], name: str) -> Tensor:
    """Return `weight` multiplied by its `scales`, in float32. `name` is for error messages.

    `block` holds a block's height and width, and is empty if the config names no block size.
    """
    if scales.dim() < 2:  # The matrix has a single scale, or one scale for each row.
        scales = scales.reshape(-1, 1)
    # Along an axis whose last block is partial, this expands the scales to one for each row or
    # column. The number of scales must then divide the matrix's size on both axes.
    scales = expand_partial_blocks(scales.float(), weight.shape, block)
    for axis in (-2, -1):
        repeats, remainder = divmod(weight.shape[axis], scales.shape[axis])
        require(not remainder, f"the scales of {name} do not fit its shape, {list(weight.shape)}")
        scales = scales.repeat_interleave(repeats, axis)
    return weight.float() * scales
