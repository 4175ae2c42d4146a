"""Pack a quantized checkpoint's own integers and scales, without rounding them again.

`integer_tile.py` describes the layout of the panels, and multiplies by them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import INTEGER_DOTS, LANES, IntegerDot
from eagle.backends.cpu.kernels.integer_tile import GROUP
from eagle.backends.cpu.kernels.matmul import narrowest
from eagle.backends.cpu.kernels.quantized import IntegerPanels
from eagle.backends.cpu.kernels.vectors import PANEL_WIDTH
from eagle.nn.quantized.matrix import QuantizedMatrix

_ROWS_PACKED_AT_ONCE = 16 * PANEL_WIDTH


def fits_in_panels(matrix: QuantizedMatrix, max_bits: int) -> bool:
    """Return whether panels of at most `max_bits` bits can hold a matrix exactly."""
    has_whole_groups = matrix.group_size % GROUP == 0 or matrix.group_size >= matrix.shape[-1]
    is_plain = matrix.offsets is None and matrix.column_order is None
    return matrix.has_integers and matrix.bits <= max_bits and has_whole_groups and is_plain


class KeptPanels(IntegerPanels):
    """The `matrix` behind `weight`, for which `fits_in_panels` must be true."""

    def __init__(
        self,
        weight: Tensor,
        matrix: QuantizedMatrix,
        bias: Tensor | None,
        instructions: IntegerDot = INTEGER_DOTS[0],
    ) -> None:
        scale_dtype = narrowest(matrix.scales)
        super().__init__(weight, matrix.bits, scale_dtype, instructions)
        self._store_bias(bias)

        for first_row in range(0, self.outputs, _ROWS_PACKED_AT_ONCE):
            rows = matrix.rows(slice(first_row, first_row + _ROWS_PACKED_AT_ONCE))
            scales = _scales_by_panel(rows.regrouped(GROUP).scales.to(scale_dtype))
            words = _words_by_panel(rows.integers(), matrix.bits)
            packed = torch.cat([scales.view(torch.uint8), words.view(torch.uint8)], -1).flatten()
            start = first_row // PANEL_WIDTH * self._panel_bytes
            self.panels[start : start + len(packed)] = packed


def _scales_by_panel(scales: Tensor) -> Tensor:
    """Rearrange scales [rows, groups] to [panels, groups, PANEL_WIDTH]."""
    padded = F.pad(scales, (0, 0, 0, -len(scales) % PANEL_WIDTH))
    by_panel = padded.unflatten(0, (-1, PANEL_WIDTH)).mT
    if scales.dtype == torch.bfloat16:  # `Vectors.load_bfloat16_halves` needs this order.
        by_panel = by_panel.unflatten(-1, (2, LANES)).mT.flatten(-2)
    return by_panel.contiguous()


def _words_by_panel(integers: Tensor, bits: int) -> Tensor:
    """Pack integers [rows, columns] into words [panels, groups, words in a group * PANEL_WIDTH]."""
    rows, columns = integers.shape
    padded = F.pad(integers, (0, -columns % GROUP, 0, -rows % PANEL_WIDTH))
    unsigned = padded.view(torch.uint8) + 2 ** (bits - 1)  # The sum wraps around, as it should.
    if bits == 4:
        first_quads, second_quads = unsigned.view(torch.int32).unflatten(1, (-1, 2)).unbind(-1)
        words = first_quads | second_quads << 4
    else:
        words = unsigned.view(torch.int32)

    words_per_group = GROUP * bits // 32
    by_panel = words.view(len(words) // PANEL_WIDTH, PANEL_WIDTH, -1, words_per_group)
    return by_panel.permute(0, 2, 3, 1).contiguous().flatten(-2)
