"""Give each number of an 8-bit matrix its own scale.

A quantized checkpoint stores one scale for a whole matrix, for each row, or for each block. A
matrix need not fill its last block: DeepSeek has one of 576 rows, in five blocks of 128. So the
size of a block comes from the config, and cannot be derived from the number of scales.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from eagle.errors import require


def trim_partial_blocks(scales: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Return scales that divide a matrix of this `shape` evenly.

    Along an axis whose last block is partial, the result has a scale for every row or column.
    """
    if scales.dim() < 2:
        return scales
    for axis, block_size in zip((-2, -1), block, strict=False):
        length = shape[axis]
        is_by_blocks = scales.shape[axis] == math.ceil(length / block_size)
        if is_by_blocks and length % block_size:
            scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, length)
    return scales


def scaled(weight: Tensor, scales: Tensor, block: Sequence[int], name: str) -> Tensor:
    """Multiply a matrix by its scales, in float32. `block` is empty if the config names none."""
    if scales.dim() < 2:  # There is one scale in all, or one for each row.
        scales = scales.reshape(-1, 1)
    scales = trim_partial_blocks(scales.float(), weight.shape, block)
    for axis in (-2, -1):
        repeats, remainder = divmod(weight.shape[axis], scales.shape[axis])
        require(not remainder, f"the scales of {name} do not fit its shape, {list(weight.shape)}")
        scales = scales.repeat_interleave(repeats, axis)
    return weight.float() * scales
