"""The inner loop of a product with floating-point arithmetic."""

from collections.abc import Callable

from llvmlite import ir

from eagle.backends.cpu.kernels.compiler import LANES, REGISTERS
from eagle.backends.cpu.kernels.vectors import (
    BYTE,
    FLOAT,
    FLOATS,
    WIDE,
    Tile,
    Value,
    Vectors,
    prefetches,
)

ROWS = REGISTERS * 3 // 8  # The sums of this many tokens fill three quarters of the registers.
_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


def float_tile(stored: str) -> Tile:
    weight_bytes = WIDE * _ITEM_BYTES[stored]

    def emit(v: Vectors, *integers: Value) -> None:
        rows, steps, inputs, stride, weights, sums, ahead, pace = integers

        def columns(step: Value, height: int) -> list[Value]:
            for line in range(0, weight_bytes, 64) if prefetches(height) else ():
                v.prefetch(v.at(v.at(ahead, step, pace), line))
            return _widened(v, v.at(weights, step, weight_bytes), stored)

        add_products(v, rows, steps, inputs, stride, columns, sums)

    return Tile(emit, ROWS, 4, weight_bytes)


def add_products(
    v: Vectors,
    rows: Value,
    steps: Value,
    inputs: Value,
    stride: Value,
    columns: Callable[[Value, int], list[Value]],  # It takes the step and the number of rows.
    sums: Value,
    sums_stride: Value | int = 4 * WIDE,
    *,
    starts_at_zero: bool = False,
) -> None:
    """Emit sums[row] += inputs[row, step] * columns(step), for each step in order."""
    for totals in v.tile_of_sums(rows, ROWS, sums, sums_stride, starts_at_zero=starts_at_zero):
        for step in v.loop(steps):
            halves, first = columns(step, len(totals)), v.at(inputs, step, 4)
            for row, held in enumerate(totals):
                factor = v.repeat(v.load(v.at(first, row, stride), FLOAT))
                for total, half in zip(held, halves, strict=True):
                    v.add_product(total, factor, half)


def _widened(v: Vectors, place: Value, stored: str) -> list[Value]:
    if stored == "bfloat16":
        return v.bfloat16_pairs(place)
    halves = [v.at(place, half, LANES * _ITEM_BYTES[stored]) for half in (0, 1)]
    if stored == "float16":
        narrow = ir.VectorType(ir.HalfType(), LANES)
        return [v.builder.fpext(v.load(half, narrow), FLOATS) for half in halves]
    if stored == "int8":
        return [
            v.builder.sitofp(v.load(half, ir.VectorType(BYTE, LANES)), FLOATS) for half in halves
        ]
    return [v.load(half) for half in halves]
