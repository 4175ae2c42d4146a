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

from eagle.backends.cpu.kernels.compiler import (
    INTEGER_DOTS,
    LANES,
    WIDENS_FLOAT16,
    copy_floats,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.copies import keep
from eagle.backends.cpu.kernels.float_tile import float_tile
from eagle.backends.cpu.kernels.integer_tile import integer_tile
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    address_of,
    share_of,
    step,
    stride_of,
    token_count,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import WIDE, typed_loop
from eagle.backends.cpu.kernels.weight_memory import allocate

TILES = {stored: float_tile(stored) for stored in ("float32", "float16", "bfloat16", "int8")}
TILES |= {f"int{n} {dot}": integer_tile(n, dot) for n in (8, 4) for dot in INTEGER_DOTS}
BLOCK = 96  # This many tokens are multiplied in one reading of the weights.
_CHUNK = 16384  # This many bytes of a panel stay in the L1 cache while all the tokens use them.
_CHECKED_AT_ONCE = 1024  # In rows.


class Product:
    """A function of each token's vector that can run as steps of a program, or by itself."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._alone: Program | None = None

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        raise NotImplementedError

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._alone is None:
            program = Program(self.inputs, self.outputs)
            self.add_to(program, program.input, program.output)
            self._alone = program
        return self._alone.run(inputs)


class PackedMatrix(Product):
    """It computes `source @ weight.T + bias`."""

    tile: str  # One of the TILES.
    steps: int  # The tile's steps over all the inputs.
    panels: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0])
        self.bias = torch.zeros(self.outputs + -self.outputs % WIDE, device="cpu")
        if bias is not None:
            self.bias[: self.outputs] = bias

    def prepare(self, program: Program, source: Buffer, width: int) -> Buffer:
        """Return a buffer that holds the first `width` numbers as the tile reads them."""
        raise NotImplementedError

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        source, step = self.prepare(program, source, self.inputs), multiplying_step(self.tile)
        addresses = self.panels.data_ptr(), self.bias.data_ptr()
        program.add(step, source, target, *addresses, self.steps, self.outputs)


class Panels(PackedMatrix):
    """The arithmetic is float32. The weights are stored in the narrowest type that is exact."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        dtype = narrowest(weight)
        self.tile, self.steps = str(dtype).removeprefix("torch."), self.inputs
        padded = F.pad(weight, (0, 0, 0, -self.outputs % WIDE)) if self.outputs % WIDE else weight
        halves = padded.reshape(-1, 2, LANES, self.inputs)
        ordered = halves.permute((0, 3, 2, 1) if dtype == torch.bfloat16 else (0, 3, 1, 2))
        self.panels = allocate(ordered.numel() * dtype.itemsize)
        self.panels.view(dtype)[: ordered.numel()].view(ordered.shape).copy_(ordered)

    def prepare(self, program: Program, source: Buffer, width: int) -> Buffer:
        if source != program.input:
            return source
        spaced = program.buffer("spaced", width)  # Its rows are spaced to suit the CPU's cache.
        program.add(keep(), source, spaced, width)
        return spaced


def narrowest(weight: Tensor) -> torch.dtype:
    """Return the narrowest type that holds the weights exactly."""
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


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def multiply_panel(
    name: str,
    sizes: tuple[int, int, int],  # The tile's own.
    count: int,
    inputs: int,
    stride: int,
    weights: int,
    bias: int,
    steps: int,
    sums: int,
) -> None:
    """Write the products of `count` tokens with one panel to `sums` [count, WIDE]."""
    rows, input_bytes, step_bytes = sizes
    chunk, passes = _CHUNK // step_bytes, -(-count // rows)
    pace, fewer, longer = -(-step_bytes // passes), count // passes, count % passes
    for token in range(count):
        copy_floats(bias, sums + 4 * WIDE * token, WIDE)
    for start in range(0, steps, chunk):
        length, low, here = min(chunk, steps - start), 0, weights + start * step_bytes
        for part in range(passes):  # Each pass prefetches a part of a later chunk.
            height = fewer + (part < longer)
            first = inputs + low * stride + start * input_bytes
            ahead = here + chunk * step_bytes + part * length * pace
            _tile(name, (height, length, first, stride, here, sums + 4 * WIDE * low, ahead, pace))
            low += height


@cache
def multiplying_step(name: str) -> Any:
    """Compile the loops around one of the TILES."""
    sizes = TILES[name][1:]

    def multiply(run: int, arguments: int, share: int) -> None:
        source, target, weights, bias, steps, outputs = unpack(arguments, 6)
        tokens, stride = token_count(run), stride_of(run, source)
        blocks, held = -(-tokens // BLOCK), np.empty((BLOCK + 1) * WIDE, np.float32)
        sums = rounded_up(start_of(held), 64)
        for block in range(blocks):
            first = block * tokens // blocks
            count, inputs = (block + 1) * tokens // blocks - first, address_of(run, source, first)
            for panel in share_of(run, share, -(-outputs // WIDE)):
                own, offset = weights + panel * steps * sizes[2], 4 * WIDE * panel
                multiply_panel(name, sizes, count, inputs, stride, own, bias + offset, steps, sums)
                width = min(WIDE, outputs - panel * WIDE)
                for token in range(count):
                    place = address_of(run, target, first + token) + offset
                    copy_floats(sums + 4 * WIDE * token, place, width)
        held[0] = 0  # This keeps the array alive until now.

    return step(multiply, name)
