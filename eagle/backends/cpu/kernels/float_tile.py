"""The inner loop of a matrix product in float32.

A *tile* is this loop. It multiplies a few tokens by a *panel*, which holds the weights of
PANEL_WIDTH outputs. Each step of the loop handles one input channel. It loads that channel's
PANEL_WIDTH weights as two vectors. Then, for each token, it multiplies those vectors by the token's
value in that channel, and adds the products to the token's sums. The sums stay in registers, and a
weight is loaded once for all the tokens. Weights may be stored in a narrower type, and are widened
as they are loaded.

The functions here emit LLVM instructions through a `Vectors`, while a kernel is being compiled.
`vectors.at(address, count, stride=1)` is the pointer that lies `count * stride` bytes past
`address`.
"""

from collections.abc import Callable

from llvmlite import ir

from eagle.backends.cpu.kernels.compiler import CACHE_LINE_BYTES, FLOAT_BYTES, LANES, REGISTERS
from eagle.backends.cpu.kernels.vectors import (
    BYTES,
    FLOAT,
    FLOATS,
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    Tile,
    Value,
    Vectors,
    should_prefetch,
)

# A tile multiplies at most this many rows (tokens). Each row's sums take two registers, so the sums
# fill three quarters of the registers. The rest are left for the weights and the inputs.
MAX_TILE_ROWS = REGISTERS * 3 // 8
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


def float_tile(stored_type: str) -> Tile:
    """Return the tile for weights that are stored as float32, float16, bfloat16 or int8."""
    step_bytes = PANEL_WIDTH * ITEM_BYTES[stored_type]

    def emit(
        vectors: Vectors,
        token_count: Value,
        step_count: Value,
        inputs: Value,
        input_stride: Value,
        weights: Value,
        sums: Value,
        prefetch_start: Value,
        prefetch_stride: Value,
    ) -> None:
        """Emit a loop that adds the tokens' `inputs` times `weights` to `sums`.

        `inputs`, `weights` and `sums` are addresses, and `input_stride` is the bytes from one
        token's inputs to the next. Meanwhile the loop prefetches later weights. It begins at the
        address `prefetch_start`, and moves on by `prefetch_stride` bytes in each step.
        """

        def load_weights(step: Value, tile_tokens: int) -> list[Value]:
            if should_prefetch(tile_tokens):
                for line_offset in range(0, step_bytes, CACHE_LINE_BYTES):
                    later_weights = vectors.at(prefetch_start, step, prefetch_stride)
                    vectors.prefetch_weights(vectors.at(later_weights, line_offset))
            return load_as_floats(vectors, vectors.at(weights, step, step_bytes), stored_type)

        add_products(vectors, token_count, step_count, inputs, input_stride, load_weights, sums)

    return Tile(emit, MAX_TILE_ROWS, input_step_bytes=FLOAT_BYTES, weight_step_bytes=step_bytes)


def add_products(
    vectors: Vectors,
    row_count: Value,
    step_count: Value,
    left: Value,
    left_stride: Value,
    load_right: Callable[[Value, int], list[Value]],
    sums: Value,
    sums_stride: Value | int = PANEL_ROW_BYTES,
) -> None:
    """Emit `sums += left @ right`, adding up the steps in order.

    `left` is the address of floats [row_count, step_count], and `sums` is the address of floats
    [row_count, PANEL_WIDTH].

    `load_right(step, rows)` must load row `step` of `right` [step_count, PANEL_WIDTH] as two
    vectors. `rows` is `row_count` as a Python int, which the loader may use to decide whether to
    prefetch.
    """
    builder = vectors.builder
    # `row_count` is known only when the kernel runs, so this loop emits one version of its body for
    # each possible value. `totals` holds two vectors of sums for each row of that version.
    for totals in vectors.sums_in_registers(row_count, MAX_TILE_ROWS, sums, sums_stride):
        for step in vectors.loop(step_count):
            right_halves = load_right(step, len(totals))
            left_column = vectors.at(left, step, FLOAT_BYTES)
            for row, row_totals in enumerate(totals):
                left_number = vectors.load(vectors.at(left_column, row, left_stride), FLOAT)
                factor = vectors.broadcast(left_number)
                for total, right_half in zip(row_totals, right_halves, strict=True):
                    # Without `pinned`, LLVM loads all the rows' factors first, and then has too
                    # few registers left for the sums.
                    new_total = vectors.multiply_add(factor, right_half, builder.load(total))
                    builder.store(vectors.pinned(new_total), total)


def load_as_floats(vectors: Vectors, pointer: Value, stored_type: str) -> list[Value]:
    """Load PANEL_WIDTH numbers, and widen them to two vectors of float32."""
    if stored_type == "bfloat16":
        return vectors.load_bfloat16_halves(pointer)

    half_bytes = LANES * ITEM_BYTES[stored_type]
    pointers = [vectors.at(pointer, half, half_bytes) for half in (0, 1)]
    if stored_type == "float32":
        return [vectors.load(half) for half in pointers]

    if stored_type == "float16":
        stored_vector = ir.VectorType(ir.HalfType(), LANES)
        widen = vectors.builder.fpext
    else:
        stored_vector = BYTES
        widen = vectors.builder.sitofp
    return [widen(vectors.load(half, stored_vector), FLOATS) for half in pointers]
