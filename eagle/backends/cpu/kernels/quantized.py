"""A matrix in int8 or int4, multiplied by activations that are rounded to int8.

This file rounds the weights when the matrix is made, and the activations in each run.
`integer_tile.py` describes how both are stored, and multiplies them. An integer that stands for a
weight or an activation is called its *level*: the number is about `level * scale`. A *group* is
GROUP consecutive inputs that share a scale. A *panel* holds the weights of PANEL_WIDTH outputs.

A weight's level is stored with an offset added (128 or 8), which makes it unsigned. That adds
`weight_offset * sum(activation levels)` to each dot product. So each group of activations is stored
with a *correction*, which cancels that term.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
"""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    FLOAT_BYTES,
    INTEGER_DOTS,
    LANES,
    Array,
    IntegerDot,
    ceil_div,
    copy_floats,
    floats,
    helper,
    pointer,
    start_of,
)
from eagle.backends.cpu.kernels.integer_tile import (
    ACTIVATION_GROUP_BYTES,
    CORRECTION_OFFSET,
    GROUP,
    SCALE_OFFSET,
    weight_group_bytes,
)
from eagle.backends.cpu.kernels.matmul import PackedMatrix
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    address_of,
    context_of,
    lazy_step,
    share_of,
    token_count,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import (
    BYTES,
    FLOAT,
    INT,
    INTS,
    PANEL_WIDTH,
    VECTOR_BYTES,
    Value,
    Vectors,
    constant,
    int_constant,
    vector_loop,
)
from eagle.nn.quantized.tensor import dequantized

f32 = np.float32  # numba would compute in float64 with any constant that is not wrapped in this.

_ROWS_ROUNDED_AT_ONCE = 16 * PANEL_WIDTH  # Only this many rows are ever held in float32.
_SCALE_BYTES = 2  # The scales that are chosen here are stored in bfloat16.
_INT8_MAX = f32(127)
_INT4_OFFSET = 8  # The levels of int4 run from -8 to 7.
# For int4, a group's largest weight is mapped to -8, and also to this many nearby values on each
# side of -8. The mapping with the least error is kept.
_SCALE_TRIALS = 4
# Dividing by a group's largest magnitude (its peak) or by its scale could overflow if that is below
# these limits. Such a group is rounded to zeros.
_MIN_PEAK = 1e-30
_MIN_SCALE = 1e-36

# A float32 as large as `_ROUNDER` has no bits left for a fraction. Adding it therefore rounds a
# number to the nearest integer, with ties going to the even one. That integer is left in the sum's
# low bits.
_ROUNDER = f32(1.5 * 2**23)
_ROUNDER_BITS = 0x4B400000
_ALL_BUT_THE_SIGN = 0x7FFFFFFF
# A bfloat16 is the high 16 bits of a float32. Adding one of these constants before the low bits are
# dropped selects the direction of rounding.
_ROUND_UP = 0xFFFF
_ROUND_TO_NEAREST = 0x8000


class IntegerPanels(PackedMatrix):
    """A matrix of integers of 8 or 4 `bits`, with a scale for each GROUP inputs."""

    def __init__(
        self, weight: Tensor, bits: int, scale_dtype: torch.dtype, instructions: IntegerDot
    ) -> None:
        """Take the memory for the panels, which a subclass fills."""
        super().__init__(weight)
        self._bits = bits
        groups = ceil_div(self.inputs, GROUP)
        self.steps = groups  # The inner loop takes one group in each iteration.
        self._panel_bytes = groups * weight_group_bytes(bits, scale_dtype.itemsize)
        size = ceil_div(self.outputs, PANEL_WIDTH) * self._panel_bytes
        scale_type = str(scale_dtype).removeprefix("torch.")
        self._allocate(f"int{bits} {instructions} {scale_type}", size)

    def prepare_inputs(self, program: Program, source: Buffer, width: int) -> Buffer:
        rounded_bytes = ceil_div(width, GROUP) * ACTIVATION_GROUP_BYTES
        rounded = program.buffer("rounded", rounded_bytes // FLOAT_BYTES)
        weight_offset = 2 ** (self._bits - 1)
        program.add(_round_activations(), source, rounded, width, weight_offset)
        return rounded


class QuantizedPanels(IntegerPanels):
    """A matrix whose weights are rounded here, to 8 or 4 `bits`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        bits: int,
        instructions: IntegerDot = INTEGER_DOTS[0],
    ) -> None:
        super().__init__(weight, bits, torch.bfloat16, instructions)
        self.refill(weight, bias)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        self._store_bias(bias)
        groups = self.steps
        # The weights are packed by a `Program`, so that all the threads take part. What that
        # program treats as one token's input is here the weights of one panel.
        packing = Program(input_width=PANEL_WIDTH * groups * GROUP, output_width=1)
        packing.add(_pack_panels(), packing.input, self._bits, groups)
        for first_row in range(0, self.outputs, _ROWS_ROUNDED_AT_ONCE):
            rows = dequantized(weight[first_row : first_row + _ROWS_ROUNDED_AT_ONCE].float())
            missing_columns = -self.inputs % GROUP
            missing_rows = -len(rows) % PANEL_WIDTH
            rows = F.pad(rows, (0, missing_columns, 0, missing_rows))

            destination = self.panels.data_ptr() + first_row // PANEL_WIDTH * self._panel_bytes
            packing.run(rows.reshape(-1, packing.input.width), context=[destination])
        return False


@lazy_step
def _round_activations(run: int, arguments: int, share: int) -> None:
    """Round the first `width` numbers of each token in `source` to groups of int8 in `target`.

    `weight_offset` is the offset with which the matrix's weights are stored.
    """
    source, target, width, weight_offset = unpack(arguments, 4)
    full_groups, leftover = divmod(width, GROUP)
    for token in share_of(run, share, token_count(run)):
        values = address_of(run, source, token)
        rounded = address_of(run, target, token)
        _round_groups((values, full_groups, rounded, weight_offset))

        if leftover:
            # The last group is filled up with zeros, which add nothing to a dot product.
            padded = np.zeros(GROUP, f32)
            copy_floats(values + FLOAT_BYTES * GROUP * full_groups, start_of(padded), leftover)
            last_group = rounded + ACTIVATION_GROUP_BYTES * full_groups
            _round_groups((start_of(padded), 1, last_group, weight_offset))
            padded[0] = 0  # numba would free the array before the call above without this write.


@vector_loop
def _round_groups(
    vectors: Vectors, source: Value, group_count: Value, target: Value, weight_offset: Value
) -> None:
    """Quantize `group_count` groups of floats at `source` to groups of int8 at `target`.

    In each group, the value of the largest magnitude becomes 127 or -127.
    """
    builder = vectors.builder
    for group in vectors.loop(group_count):
        group_source = vectors.at(source, group, FLOAT_BYTES * GROUP)
        group_target = vectors.at(target, group, ACTIVATION_GROUP_BYTES)
        parts = [
            vectors.load(vectors.at(group_source, part, VECTOR_BYTES))
            for part in range(GROUP // LANES)
        ]

        peak = _largest_magnitude(vectors, parts)
        is_nonzero = builder.fcmp_ordered(">", peak, FLOAT(_MIN_PEAK))
        inverse_scale = builder.select(is_nonzero, builder.fdiv(FLOAT(127), peak), FLOAT(0))
        vectors.store(builder.fdiv(peak, FLOAT(127)), vectors.at(group_target, SCALE_OFFSET))

        lane_sums = INTS(None)
        for index, part in enumerate(parts):
            # `_ROUNDER` is so large that adding it rounds to an integer, which ends up in the sum's
            # low bits. Subtracting the bits of `_ROUNDER` leaves that integer.
            scaled = builder.fmul(part, vectors.broadcast(inverse_scale))
            shifted = builder.fadd(scaled, constant(float(_ROUNDER)))
            levels = builder.sub(builder.bitcast(shifted, INTS), int_constant(_ROUNDER_BITS))
            vectors.store(builder.trunc(levels, BYTES), vectors.at(group_target, index, LANES))
            lane_sums = builder.add(lane_sums, levels)

        # The stored weights are too large by `weight_offset`, and this correction cancels that.
        level_sum = vectors.call(f"llvm.vector.reduce.add.v{LANES}i32", INT, [lane_sums])
        correction = builder.neg(builder.mul(level_sum, builder.trunc(weight_offset, INT)))
        vectors.store(correction, vectors.at(group_target, CORRECTION_OFFSET))


def _largest_magnitude(vectors: Vectors, parts: list[Value]) -> Value:
    """Return the largest absolute value in some vectors of floats, or NaN if they hold one."""
    builder = vectors.builder
    # Floats without a sign are ordered as their bits are, and a NaN comes after them all.
    lane_peaks = INTS(None)
    for part in parts:
        magnitudes = builder.and_(builder.bitcast(part, INTS), int_constant(_ALL_BUT_THE_SIGN))
        lane_peaks = vectors.call(f"llvm.smax.v{LANES}i32", INTS, [lane_peaks, magnitudes])
    peak_bits = vectors.call(f"llvm.vector.reduce.smax.v{LANES}i32", INT, [lane_peaks])
    return builder.bitcast(peak_bits, FLOAT)


@lazy_step
def _pack_panels(run: int, arguments: int, share: int) -> None:
    """Round float weights, and write them as panels to the address that `Program.run` was given.

    Each row of the buffer `source` holds one panel's weights, as [PANEL_WIDTH, groups * GROUP]. So
    the program's "tokens" are panels here, and `token_count` is the number of panels.
    """
    source, bits, groups = unpack(arguments, 3)
    (destination,) = unpack(context_of(run), 1)
    group_bytes = weight_group_bytes(bits, _SCALE_BYTES)
    values = np.empty((GROUP, PANEL_WIDTH), f32)
    # `_choose_scales` works in six arrays, each of which has one number for each output.
    workspace = np.empty((6, PANEL_WIDTH), f32)
    levels_per_word = 32 // bits
    offset = 2 ** (bits - 1)

    for panel in share_of(run, share, token_count(run)):
        weights = floats(address_of(run, source, panel), PANEL_WIDTH * groups * GROUP)
        for group in range(groups):
            # The group is transposed, so that the loops below are vectorized over the outputs.
            for output in range(PANEL_WIDTH):
                for i in range(GROUP):
                    values[i, output] = weights[(output * groups + group) * GROUP + i]

            packed_group = destination + (panel * groups + group) * group_bytes
            _choose_scales(values, bits, workspace)
            scales = workspace[0]
            inverse_scales = workspace[1]  # `_store_scales` fills this with 1 / each stored scale.
            _store_scales(scales, bits, packed_group, inverse_scales)

            first_word = pointer(packed_group + PANEL_WIDTH * _SCALE_BYTES, np.uint32)
            words = numba.carray(first_word, (GROUP // levels_per_word, PANEL_WIDTH))
            words[:] = 0
            # A 32-bit word holds one output's levels for consecutive inputs. The first four go to
            # its four bytes. In int4 they fill only the low halves, and the next four go to the
            # high halves.
            for i in range(GROUP):
                word = words[i // levels_per_word]
                byte = i % 4
                half_of_byte = i % levels_per_word // 4  # In int8 this is always 0.
                shift = byte * 8 + half_of_byte * 4
                for output in range(PANEL_WIDTH):
                    level = _nearest_level(values[i, output] * inverse_scales[output], f32(offset))
                    word[output] |= np.uint32(np.int32(level) + offset) << np.uint32(shift)


@helper
def _store_scales(scales: Array, bits: int, target: int, inverse_scales: Array) -> None:
    """Store one group's scales at `target` in bfloat16.

    The inverses of the scales, as they were stored, are written to `inverse_scales`.
    """
    # For int8 the scale is rounded up, because a smaller scale would clip the largest weight.
    rounding = _ROUND_UP if bits == 8 else _ROUND_TO_NEAREST
    for output in range(PANEL_WIDTH):
        bfloat16_bits = (f32(scales[output]).view(np.uint32) + rounding) >> 16
        # A panel's outputs fill two vectors of LANES. Each 32-bit lane holds one scale for each of
        # those vectors, so that a single load reads all the scales.
        interleaved_index = output % LANES * 2 + output // LANES
        pointer(target, np.uint16)[interleaved_index] = bfloat16_bits

        scale = np.uint32(bfloat16_bits << 16).view(f32)
        inverse_scales[output] = f32(1) / scale if abs(scale) > f32(_MIN_SCALE) else f32(0)


@helper
def _nearest_level(value: np.float32, offset: np.float32) -> np.float32:
    """Round `value` to the nearest integer from `-offset` to `offset - 1`."""
    level = value + _ROUNDER - _ROUNDER  # The sum is so large that float32 drops its fraction.
    if level < -offset:
        return -offset
    if level > offset - f32(1):
        return offset - f32(1)
    return level


@helper
def _choose_scales(values: Array, bits: int, workspace: Array) -> None:
    """Choose a scale for each output of one group [GROUP, PANEL_WIDTH], into `workspace[0]`.

    An int8 scale maps the largest weight to 127. For int4, several scales are tried, and the one
    with the least weighted squared error wins. Each weight's error is weighted by the square of
    that weight, which gives a lower perplexity than an unweighted error does.
    """
    scales = workspace[0]
    inverse_scales = workspace[1]
    # An output's peak is its weight of the largest magnitude. It keeps its sign.
    peaks = workspace[2]
    best_fits = workspace[3]
    cross_sums = workspace[4]
    square_sums = workspace[5]
    peaks[:] = 0
    best_fits[:] = 0
    scales[:] = 0

    for i in range(GROUP):
        for output in range(PANEL_WIDTH):
            value = values[i, output]
            peaks[output] = value if abs(value) > abs(peaks[output]) else peaks[output]

    if bits == 8:
        for output in range(PANEL_WIDTH):
            scales[output] = abs(peaks[output]) / _INT8_MAX
        return

    for trial in range(-_SCALE_TRIALS, _SCALE_TRIALS + 1):
        # int4 reaches further below zero than above it. So the peak is mapped to about -8, whatever
        # its sign, and the scale may be negative. The trials map it to evenly spaced values from -7
        # to -9.
        scaled_peak = f32(-_INT4_OFFSET - trial / _SCALE_TRIALS)
        for output in range(PANEL_WIDTH):
            has_weights = abs(peaks[output]) > _MIN_PEAK
            inverse_scales[output] = scaled_peak / peaks[output] if has_weights else 0
            cross_sums[output] = 0
            square_sums[output] = 0

        for i in range(GROUP):
            for output in range(PANEL_WIDTH):
                scaled = values[i, output] * inverse_scales[output]
                level = _nearest_level(scaled, f32(_INT4_OFFSET))
                importance = scaled * scaled
                cross_sums[output] += importance * level * scaled
                square_sums[output] += importance * level * level

        # Now keep the levels, and multiply this trial's scale by a factor f. The weighted error is
        #     sum(importance * (scaled - f * level)**2) = constant - 2 * f * cross + f**2 * square.
        # It is least at f = cross / square, where it equals constant - cross**2 / square. So a
        # larger `fit` is better. The whole error grows with `scaled_peak**4`, which is divided out
        # to make the trials comparable.
        for output in range(PANEL_WIDTH):
            cross = cross_sums[output]
            square = square_sums[output]
            fit = cross * cross / (square * scaled_peak**4) if square else f32(0)
            if fit > best_fits[output]:
                best_fits[output] = fit
                scales[output] = cross / (square * inverse_scales[output])
