"""What the readers of the formats share: how they describe a matrix, and how they read scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.errors import require
from eagle.nn.quantized.matrix import QuantizedMatrix

_EXPONENT_BIAS = 127  # A scale of one byte (E8M0) stands for 2 ** (byte - 127).


class StoredMatrix(NamedTuple):
    """A quantized matrix that has been found in a checkpoint, but has not been read yet."""

    shape: tuple[int, ...]
    """The shape that the matrix has in an unquantized checkpoint."""
    parts: Sequence[str]
    """The names of the stored tensors that it is made from, with the codes first."""
    read: Callable[[], QuantizedMatrix]
    is_transposed: bool = False
    """Whether the result of `read` must be transposed to get `shape`."""


def as_floats(scales: Tensor) -> Tensor:
    """Return stored scales in a type that torch can compute with, without rounding them."""
    if scales.dtype == torch.uint8:
        return (scales.float() - _EXPONENT_BIAS).exp2().bfloat16()
    require(scales.is_floating_point(), f"its scales have the type {scales.dtype}")
    return scales.bfloat16() if scales.itemsize == 1 else scales


def for_each_row(
    per_block: Tensor, shape: Sequence[int], block: Sequence[int]
) -> tuple[Tensor, int]:
    """Repeat the scales of a matrix's blocks for each row. Return them, and a block's width.

    A checkpoint may store one scale for a whole matrix, for each row, or for each block. A matrix
    need not fill its last block: DeepSeek has one of 576 rows, in five blocks of 128. So the height
    and the width in `block` come from the config. Where they do not fit, as when `block` is empty,
    the scales must divide the matrix evenly.
    """
    if per_block.dim() < len(shape):
        per_block = per_block.reshape(*shape[:-2], -1, 1)

    sizes = []
    for length, count, stated_size in zip(
        shape[-2:], per_block.shape[-2:], block or (0, 0), strict=True
    ):
        if stated_size and count == math.ceil(length / stated_size):
            sizes.append(stated_size)
        else:
            require(
                count > 0 and length % count == 0,
                f"its {list(per_block.shape)} scales do not fit its shape, {list(shape)}",
            )
            sizes.append(length // count)

    height, width = sizes
    return per_block.repeat_interleave(height, -2)[..., : shape[-2], :].contiguous(), width


def offsets_of(zero_points: Tensor, scales: Tensor) -> Tensor | None:
    """Return the offsets of a format that computes `(code - zero_point) * scale`."""
    if not zero_points.any():
        return None
    require(zero_points.shape == scales.shape, "its zero points do not match its scales")
    return -zero_points.float() * scales.float()


def sorted_by_group(
    integers: Tensor, groups: Tensor, build: Callable[[Tensor], QuantizedMatrix]
) -> QuantizedMatrix:
    """Build a matrix from `integers` [rows, columns], whose column i is in group `groups[i]`.

    GPTQ's "activation order" scatters each group over the columns, so they are sorted here.
    """
    require(groups.shape == integers.shape[-1:], "it does not name a group for each column")
    sorted_groups, order = groups.long().sort(stable=True)
    columns = torch.arange(len(groups), device=groups.device)
    if torch.equal(order, columns):
        matrix = build(integers)
    else:
        matrix = replace(build(integers[:, order]), column_order=order)
    require(
        torch.equal(sorted_groups, columns // matrix.group_size),
        f"its groups do not have {matrix.group_size} columns each",
    )
    return matrix
