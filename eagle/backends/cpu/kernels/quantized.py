"""A matrix in int8 or int4, multiplied by activations that are rounded to int8.

integer_tile.py describes how both are stored.
"""

import numba
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    INTEGER_DOTS,
    LANES,
    Array,
    IntegerDot,
    floats,
    helper,
    pointer,
)
from eagle.backends.cpu.kernels.integer_tile import ACTIVATION_BYTES, GROUP, group_bytes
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
from eagle.backends.cpu.kernels.vectors import WIDE
from eagle.backends.cpu.kernels.weight_memory import allocate

f32 = np.float32
_ROUNDED_AT_ONCE = 16 * WIDE  # Only this many rows are ever held in float32.
_TRIALS = 4  # An int4 group tries this many scales on each side of the one that clips nothing.
_ROUNDER = f32(1.5 * 2**23)  # Adding and subtracting this rounds to the nearest even integer.


class QuantizedPanels(PackedMatrix):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        bits: int,
        instructions: IntegerDot = INTEGER_DOTS[0],
    ) -> None:
        super().__init__(weight, bias)
        self._bits, self.tile = bits, f"int{bits} {instructions}"
        self.steps = -(-self.inputs // GROUP)
        panel_bytes = self.steps * group_bytes(bits)
        self.panels = allocate(len(self.bias) // WIDE * panel_bytes)
        packing = Program(WIDE * self.steps * GROUP, 1)  # Its "tokens" are panels.
        packing.add(_pack(), packing.input, bits, self.steps)
        for start in range(0, self.outputs, _ROUNDED_AT_ONCE):
            rows = weight[start : start + _ROUNDED_AT_ONCE].float()
            rows = F.pad(rows, (0, -self.inputs % GROUP, 0, -len(rows) % WIDE))
            address = self.panels.data_ptr() + start // WIDE * panel_bytes
            packing.run(rows.reshape(-1, packing.input.width), [address])

    def prepare(self, program: Program, source: Buffer, width: int) -> Buffer:
        rounded = program.buffer("rounded", -(-width // GROUP) * ACTIVATION_BYTES // 4)
        program.add(_round_activations(), source, rounded, width, 2 ** (self._bits - 1))
        return rounded


@lazy_step
def _round_activations(run: int, arguments: int, share: int) -> None:
    source, target, width, offset = unpack(arguments, 4)
    for token in share_of(run, share, token_count(run)):
        values, rounded = address_of(run, source, token), address_of(run, target, token)
        for group in range(width // GROUP):
            _round_group(
                values + 4 * GROUP * group, GROUP, rounded + ACTIVATION_BYTES * group, offset
            )
        rest = width % GROUP
        if rest:  # The other bytes meet weights of 0, but count in the sum.
            last = rounded + ACTIVATION_BYTES * (width // GROUP)
            floats(last, GROUP // 4)[:] = 0
            _round_group(values + 4 * (width - rest), rest, last, offset)


@helper
def _round_group(source: int, count: int, target: int, offset: int) -> None:
    bits, values, rounded = (
        pointer(source, np.int32),
        floats(source, count),
        pointer(target, np.int8),
    )
    largest, total = np.int32(0), np.int32(0)
    for i in range(count):  # Without their signs, floats compare as their bits do.
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    size = np.int32(largest).view(f32)
    factor = f32(127) / size if size > f32(1e-30) else f32(0)
    for i in range(count):
        whole = np.int32(f32(values[i] * factor + _ROUNDER).view(np.int32) - 0x4B400000)
        rounded[i] = whole
        total = np.int32(total + whole)
    floats(target + GROUP, 1)[0] = size / f32(127)
    pointer(target + GROUP + 4, np.int32)[0] = -offset * total


@lazy_step
def _pack(run: int, arguments: int, share: int) -> None:
    source, bits, groups = unpack(arguments, 3)
    (packed,), size = unpack(context_of(run), 1), WIDE * (2 + GROUP * bits // 8)
    values, work = np.empty((GROUP, WIDE), f32), np.empty((6, WIDE), f32)
    per_word, half = 32 // bits, 2 ** (bits - 1)
    for panel in share_of(run, share, token_count(run)):
        rows = floats(address_of(run, source, panel), WIDE * groups * GROUP)
        for group in range(groups):
            for output in range(WIDE):
                for i in range(GROUP):
                    values[i, output] = rows[(output * groups + group) * GROUP + i]
            scales, factors, place = work[0], work[1], packed + (panel * groups + group) * size
            _choose_scales(values, bits, work)
            for output in range(WIDE):  # int8 must not clip, so its scale is rounded up.
                high = (
                    f32(scales[output]).view(np.uint32) + (0xFFFF if bits == 8 else 0x8000)
                ) >> 16
                pointer(place, np.uint16)[output % LANES * 2 + output // LANES] = high
                scale = np.uint32(high << 16).view(f32)
                factors[output] = f32(1) / scale if abs(scale) > f32(1e-36) else f32(0)
            words = numba.carray(pointer(place + 2 * WIDE, np.uint32), (GROUP // per_word, WIDE))
            words[:] = 0
            for i in range(GROUP):
                word, shift = words[i // per_word], i % 4 * 8 + i % per_word // 4 * 4
                for output in range(WIDE):
                    level = _level(values[i, output] * factors[output], f32(half))
                    word[output] |= np.uint32(np.int32(level) + half) << np.uint32(shift)


@helper
def _level(value: np.float32, half: np.float32) -> np.float32:
    whole = value + _ROUNDER - _ROUNDER
    return -half if whole < -half else half - f32(1) if whole > half - f32(1) else whole


@helper
def _choose_scales(values: Array, bits: int, work: Array) -> None:
    """Write each output's scale to `work[0]`.

    An int4 scale has the least squared error, in which each weight counts by its own square. That
    gives a lower perplexity than equal counts do.
    """
    scales, factors, peaks, best, fits, norms = work[0], work[1], work[2], work[3], work[4], work[5]
    peaks[:], best[:], scales[:] = 0, 0, 0
    for i in range(GROUP):
        for n in range(WIDE):
            peaks[n] = values[i, n] if abs(values[i, n]) > abs(peaks[n]) else peaks[n]
    if bits == 8:
        for n in range(WIDE):
            scales[n] = abs(peaks[n]) / f32(127)
        return
    for trial in range(-_TRIALS, _TRIALS + 1):
        reach = f32(-8 - trial / _TRIALS)  # The largest weight goes to about -8, whatever its sign.
        for n in range(WIDE):
            factors[n], fits[n], norms[n] = reach / peaks[n] if abs(peaks[n]) > 1e-30 else 0, 0, 0
        for i in range(GROUP):
            for n in range(WIDE):
                exact = values[i, n] * factors[n]
                level, weight = _level(exact, f32(8)), exact * exact
                fits[n] += weight * level * exact
                norms[n] += weight * level * level
        for n in range(WIDE):
            explained = fits[n] * fits[n] / (norms[n] * reach**4) if norms[n] else f32(0)
            if explained > best[n]:
                best[n], scales[n] = explained, fits[n] / (norms[n] * factors[n])
