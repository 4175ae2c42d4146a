"""The one form in which a quantized matrix is held, whichever format it was stored in.

A *code* is a number of four or eight bits. A *group* is a run of consecutive weights in one row,
which share a scale and perhaps an offset:

    weight = code * scale + offset

That value, computed in float32, is what the checkpoint means.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from eagle.errors import require

CodeType = Literal["int4", "int8", "fp4", "fp8"]

INT4_BIAS = 8  # An int4 code is stored with this added, so that it is not negative.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_DEQUANTIZED_AT_ONCE = 2**20  # This many weights are worked on at a time, to save memory.


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix [rows, columns], or a stack of matrices such as [experts, rows, columns]."""

    code_type: CodeType
    """How to read a code. "fp4" is the E2M1 format, and "fp8" is E4M3."""
    codes: Tensor
    """The codes as bytes. A byte holds two codes of four bits, with the first in its low half."""
    scales: Tensor
    """Each group's scale, as [..., rows, groups]."""
    group_size: int
    """The number of weights in a group. A row's last group may have fewer."""
    offsets: Tensor | None = None
    """Each group's offset, or None if the matrix is symmetric around zero."""
    column_order: Tensor | None = None
    """The true column of each stored column, if the columns had to be sorted by their group."""

    def __post_init__(self) -> None:
        *rows, columns = self.shape
        needed = [*rows, math.ceil(columns / self.group_size)]
        for per_group in (self.scales, self.offsets):
            if per_group is not None:
                require(
                    list(per_group.shape) == needed,
                    f"its groups of {self.group_size} need {needed} scales, but it has "
                    f"{list(per_group.shape)}",
                )

    @property
    def bits(self) -> int:
        return 4 if self.code_type in ("int4", "fp4") else 8

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights that the codes stand for."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits)

    @property
    def has_integers(self) -> bool:
        return self.code_type in ("int4", "int8")

    @property
    def nbytes(self) -> int:
        tensors = (self.codes, self.scales, self.offsets, self.column_order)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def integers(self) -> Tensor:
        """Return the codes of a matrix that `has_integers` as int8, with one for each weight."""
        if self.code_type == "int8":
            return self.codes.view(torch.int8)
        return split_nibbles(self.codes).view(torch.int8) - INT4_BIAS

    def is_finite(self) -> bool:
        # FP8 has no infinity. Its NaN is the code whose seven low bits are all set.
        if self.code_type == "fp8" and (self.codes & 0x7F).max() == 0x7F:
            return False
        per_group = (self.scales, self.offsets)
        return all(bool(tensor.isfinite().all()) for tensor in per_group if tensor is not None)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weights as an ordinary tensor."""
        columns = self.shape[-1]
        flat = self.map_rows(lambda tensor: tensor.flatten(0, -2))
        weights = torch.empty(flat.shape, dtype=dtype, device=self.codes.device)
        true_columns = slice(None) if self.column_order is None else self.column_order

        rows_at_once = max(1, _DEQUANTIZED_AT_ONCE // columns)
        for first_row in range(0, len(weights), rows_at_once):
            rows = slice(first_row, first_row + rows_at_once)
            weights[rows, true_columns] = flat.rows(rows)._in_float32().to(dtype)
        return weights.view(self.shape)

    def rows(self, index: slice) -> "QuantizedMatrix":
        """Return a part of the first axis."""
        return self.map_rows(lambda tensor: tensor[index])

    def map_rows(self, move: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Rearrange whole rows. `move` must leave the last axis of its tensor alone."""
        offsets = None if self.offsets is None else move(self.offsets)
        return replace(self, codes=move(self.codes), scales=move(self.scales), offsets=offsets)

    def to(self, device: torch.device) -> "QuantizedMatrix":
        moved = self.map_rows(lambda tensor: tensor.to(device))
        if self.column_order is None:
            return moved
        return replace(moved, column_order=self.column_order.to(device))

    def regrouped(self, group_size: int) -> "QuantizedMatrix":
        """Return the same weights in smaller groups, none of which may span two present groups."""
        if group_size == self.group_size:
            return self
        first_columns = torch.arange(0, self.shape[-1], group_size, device=self.codes.device)
        present_groups = first_columns // self.group_size
        offsets = None if self.offsets is None else self.offsets[..., present_groups]
        scales = self.scales[..., present_groups]
        return replace(self, scales=scales, offsets=offsets, group_size=group_size)

    def _in_float32(self) -> Tensor:
        """Return the weights of a matrix with two axes, in the order of the stored columns."""
        columns = self.shape[-1]

        def for_each_weight(per_group: Tensor) -> Tensor:
            return per_group.float().repeat_interleave(self.group_size, 1)[:, :columns]

        weights = self._code_values() * for_each_weight(self.scales)
        if self.offsets is not None:
            weights += for_each_weight(self.offsets)
        return weights

    def _code_values(self) -> Tensor:
        if self.has_integers:
            return self.integers().float()
        if self.code_type == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=self.codes.device)
        values = torch.cat([magnitudes, -magnitudes])  # A code's highest bit is its sign.
        return values[split_nibbles(self.codes).int()]


def split_nibbles(packed: Tensor) -> Tensor:
    """Turn each byte into two bytes, which hold its low half and then its high half."""
    return torch.stack([packed & 0x0F, packed >> 4], -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """Undo `split_nibbles`."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def integer_matrix(
    integers: Tensor, bits: int, scales: Tensor, group_size: int, offsets: Tensor | None = None
) -> QuantizedMatrix:
    """Return the matrix whose codes are `integers`, which are signed and fit in `bits` bits."""
    integers = integers.to(torch.int8).contiguous()
    if bits > 4 or integers.shape[-1] % 2:
        return QuantizedMatrix("int8", integers.view(torch.uint8), scales, group_size, offsets)
    codes = join_nibbles((integers + INT4_BIAS).view(torch.uint8))
    return QuantizedMatrix("int4", codes, scales, group_size, offsets)


def join(
    matrices: Sequence[QuantizedMatrix], combine: Callable[[list[Tensor]], Tensor]
) -> QuantizedMatrix | None:
    """Join whole rows with `combine`, which stacks or concatenates tensors.

    Return None if no single `QuantizedMatrix` can hold all the matrices exactly.
    """
    first = matrices[0]
    if not all(_have_same_order(first, matrix) for matrix in matrices):
        return None
    if len({matrix.code_type for matrix in matrices}) > 1:
        if not all(matrix.has_integers for matrix in matrices):
            return None
        matrices = [_in_int8(matrix) for matrix in matrices]

    group_size = math.gcd(*(matrix.group_size for matrix in matrices))
    matrices = [matrix.regrouped(group_size) for matrix in matrices]
    offsets = None
    if any(matrix.offsets is not None for matrix in matrices):
        offsets = combine([_offsets_or_zeros(matrix) for matrix in matrices])
    return replace(
        matrices[0],
        codes=combine([matrix.codes for matrix in matrices]),
        scales=combine([matrix.scales for matrix in matrices]),
        offsets=offsets,
    )


def _have_same_order(first: QuantizedMatrix, second: QuantizedMatrix) -> bool:
    if first.column_order is None or second.column_order is None:
        return first.column_order is second.column_order
    return torch.equal(first.column_order, second.column_order)


def _in_int8(matrix: QuantizedMatrix) -> QuantizedMatrix:
    return replace(matrix, code_type="int8", codes=matrix.integers().view(torch.uint8))


def _offsets_or_zeros(matrix: QuantizedMatrix) -> Tensor:
    return torch.zeros_like(matrix.scales) if matrix.offsets is None else matrix.offsets
