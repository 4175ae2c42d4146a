"""A compiled step that reads rows of a table, such as a model's embeddings.

The table is read where it lies, in float32, bfloat16 or float16. `program.py` explains the three
arguments of every compiled step: `run`, `arguments` and `share`.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import helper, pointer
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    Switch,
    compile_step,
    row_of,
    share_of,
    token_count,
    unpack,
    weights_of,
)

_TABLE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FLOAT32 = _TABLE_TYPES.index(torch.float32)
_BFLOAT16 = _TABLE_TYPES.index(torch.bfloat16)


class Lookup:
    """Maps ids, which a buffer holds as floats, to the rows of `table` [rows, width] in float32."""

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._step = Switch()
        self.follow_table()

    def follow_table(self) -> None:
        """Read the table from its present memory, to which an update may have moved it."""
        table_type = _TABLE_TYPES.index(self._table.dtype)
        self._step.point_to(_lookup_step(table_type), self._table.detach().contiguous())

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Append the step that writes the row of each id in `source` to `target`."""
        rows, width = self._table.shape
        self._step.add_to(program, source, target, source.width, rows, width)


@cache
def _lookup_step(table_type: int) -> Any:
    """Compile the step for a table of the type `_TABLE_TYPES[table_type]`."""

    def look_up(run: int, arguments: int, share: int) -> None:
        _switch, source, target, id_count, rows, width = unpack(arguments, 6)
        table = weights_of(arguments)
        for token in share_of(run, share, token_count(run)):
            ids = row_of(run, source, token, id_count)
            results = row_of(run, target, token, id_count * width)
            for index in range(id_count):
                row = min(max(np.int64(ids[index]), 0), rows - 1)
                for column in range(width):
                    number = _read_number(table, row * width + column, table_type)
                    results[index * width + column] = number

    return compile_step(look_up, str(table_type))


@helper
def _read_number(table: int, index: int, table_type: int) -> np.float32:
    """Read one number of a table of the type `_TABLE_TYPES[table_type]`, as a float32."""
    if table_type == _FLOAT32:
        return pointer(table, np.float32)[index]

    bits = np.uint32(pointer(table, np.uint16)[index])
    if table_type == _BFLOAT16:
        return np.uint32(bits << 16).view(np.float32)

    # The float16's sign, exponent and mantissa are shifted to their positions in a float32. The
    # exponent's bias is 15 in a float16 and 127 in a float32, so the result is 2**112 times too
    # small.
    sign = (bits & 0x8000) << 16
    exponent_and_mantissa = (bits & 0x7FFF) << 13
    too_small = np.uint32(sign | exponent_and_mantissa).view(np.float32)
    return too_small * np.float32(2.0**112)
