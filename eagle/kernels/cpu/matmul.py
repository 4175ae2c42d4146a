"""A compiled matrix product that reads its weights once, at the memory's full speed.

The weights are stored in panels of WIDE outputs, in the order in which they are read. The next ones
are prefetched while the present ones are multiplied. For a few tokens the arithmetic takes less
time than the reading, so a small tree costs little more than one token.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba.extending import intrinsic
from torch import Tensor

from eagle.kernels.cpu.compiler import (
    INTEGER_DOTS,
    LANES,
    WIDENS_FLOAT16,
    floats,
    helper,
    rounded_up,
    start_of,
)
from eagle.kernels.cpu.elementwise import keep
from eagle.kernels.cpu.float_tile import float_tile
from eagle.kernels.cpu.integer_tile import integer_tile
from eagle.kernels.cpu.program import (
    Buffer,
    Program,
    address_of,
    share_of,
    step,
    stride_of,
    token_count,
    unpack,
)
from eagle.kernels.cpu.vectors import WIDE, typed_loop
from eagle.kernels.cpu.weight_memory import allocate

TILES = {stored: float_tile(stored) for stored in ("float32", "float16", "bfloat16", "int8")}
TILES |= {f"int{n} {dot}": integer_tile(n, dot) for n in (8, 4) for dot in INTEGER_DOTS}
_BLOCK = 96  # This many tokens are multiplied in one reading of the weights.
_CHUNK = 16384  # This many bytes of a panel stay in the L1 cache while all the tokens use them.
_CHECKED_AT_ONCE = 1024  # In rows.


class Product:
    """The base of the packed matrices. A subclass stores `_panels`, and defines `add_to`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self._bias = torch.zeros(self.outputs + -self.outputs % WIDE, device="cpu")
        if bias is not None:
            self._bias[: self.outputs] = bias
        self._alone: Program | None = None

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Add the steps that write `source @ weight.T + bias` to `target`."""
        raise NotImplementedError

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._alone is None:
            program = Program(self.inputs, self.outputs)
            self.add_to(program, program.input, program.output)
            self._alone = program
        return self._alone.run(inputs)


class Panels(Product):
    """The arithmetic is float32. The weights are stored in the narrowest type that is exact."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        dtype = _narrowest(weight)
        self.stored = str(dtype).removeprefix("torch.")
        padded = F.pad(weight, (0, 0, 0, -self.outputs % WIDE)) if self.outputs % WIDE else weight
        halves = padded.reshape(-1, 2, LANES, self.inputs)
        ordered = halves.permute((0, 3, 2, 1) if dtype == torch.bfloat16 else (0, 3, 1, 2))
        self._panels = allocate(ordered.numel() * dtype.itemsize)
        self._panels.view(dtype)[: ordered.numel()].view(ordered.shape).copy_(ordered)

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        if source == program.input:  # A scratch buffer's rows are spaced to suit the CPU's cache.
            source = program.buffer("spaced", source.width)
            program.add(keep(), program.input, source, 0, source.width)
        addresses = self._panels.data_ptr(), self._bias.data_ptr()
        program.add(
            multiplying_step(self.stored), source, target, *addresses, self.inputs, self.outputs
        )


def _narrowest(weight: Tensor) -> torch.dtype:
    if weight.dtype == torch.int8:
        return weight.dtype
    narrow = [torch.bfloat16, *[torch.float16] * WIDENS_FLOAT16]
    if weight.dtype in narrow:
        return weight.dtype
    for dtype in narrow:
        parts = (part.float() for part in weight.split(_CHECKED_AT_ONCE))
        if all(torch.equal(part.to(dtype).float(), part) for part in parts):
            return dtype
    return torch.float32


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _tile(typing: Any, name: Any, integers: Any) -> Any:
    """A kernel names its tile, because numba cannot cache a closure that holds an intrinsic."""
    is_known = isinstance(name, numba.types.StringLiteral)
    return typed_loop(TILES[name.literal_value].emit, name, integers) if is_known else None


@cache
def multiplying_step(name: str) -> Any:
    """Compile the loops around one of the TILES."""
    _, rows, input_bytes, step_bytes = TILES[name]
    chunk = _CHUNK // step_bytes

    def multiply(run: int, arguments: int, share: int) -> None:
        source, target, weights, bias, steps, outputs = unpack(arguments, 6)
        tokens, stride = token_count(run), stride_of(run, source)
        blocks, held = -(-tokens // _BLOCK), np.empty((_BLOCK + 1) * WIDE, np.float32)
        sums = rounded_up(start_of(held), 64)
        for block in range(blocks):
            first = block * tokens // blocks
            count = (block + 1) * tokens // blocks - first
            passes = -(-count // rows)
            pace, fewer, longer = -(-step_bytes // passes), count // passes, count % passes
            for panel in share_of(run, share, -(-outputs // WIDE)):
                for token in range(count):
                    _copy(floats(bias + 4 * WIDE * panel, WIDE), sums + 4 * WIDE * token)
                for start in range(0, steps, chunk):
                    length, low = min(chunk, steps - start), 0
                    here = weights + (panel * steps + start) * step_bytes
                    for part in range(passes):  # Each pass prefetches a part of a later chunk.
                        height = fewer + (part < longer)
                        inputs = address_of(run, source, first + low) + start * input_bytes
                        ahead = here + chunk * step_bytes + part * length * pace
                        own = sums + 4 * WIDE * low
                        _tile(name, (height, length, inputs, stride, here, own, ahead, pace))
                        low += height
                width = min(WIDE, outputs - panel * WIDE)
                for token in range(count):
                    place = address_of(run, target, first + token) + 4 * WIDE * panel
                    _copy(floats(sums + 4 * WIDE * token, width), place)
        held[0] = 0  # This keeps the array alive until now.

    return step(multiply, name)


@helper
def _copy(values: np.ndarray, address: int) -> None:
    copy = floats(address, len(values))
    for i in range(len(values)):
        copy[i] = values[i]
