"""The inner loop of a product of quantized weights and int8 activations.

Both have one scale for each GROUP inputs. A group's dot product is an exact integer, so every
instruction set gives the same one.

The weights of a group and a panel are stored as WIDE bfloat16 scales, and then as 32-bit words. An
int8 word holds four inputs of one output. An int4 word holds eight, with the first four in the low
halves of its bytes. Half the range is added to each weight, because the instructions need one
unsigned factor. A group of activations is stored as its int8 values, its float32 scale, and the
int32 that cancels that addition.
"""

from llvmlite import ir

from eagle.backends.cpu.kernels.compiler import LANES, REGISTERS, IntegerDot
from eagle.backends.cpu.kernels.vectors import (
    BYTE,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    SHORT,
    WIDE,
    Tile,
    Value,
    Vectors,
    prefetches,
)

GROUP = 32
ACTIVATION_BYTES = GROUP + 8
_NATIVE_LANES = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8, "dotprod": 4}
_BYTES, _SHORTS = ir.VectorType(BYTE, 32), ir.VectorType(SHORT, 16)  # These fill an AVX2 register.


def group_bytes(bits: int) -> int:
    return WIDE * (2 + GROUP * bits // 8)


def integer_tile(bits: int, instructions: IntegerDot) -> Tile:
    most = 6 if REGISTERS == 32 or bits == 4 else 4  # Each token needs registers for its sums.

    def emit(v: Vectors, *integers: Value) -> None:
        rows, steps, inputs, stride, weights, sums, ahead, pace = integers
        b, lines = v.builder, group_bytes(bits) // 64
        for totals in v.tile_of_sums(rows, most, sums):
            gap = b.sdiv(pace, pace.type(lines))
            for step in v.loop(steps):
                group, first = v.at(weights, step, group_bytes(bits)), v.at(ahead, step, pace)
                coming = [
                    v.at(first, line, gap) for line in range(lines) if prefetches(len(totals))
                ]
                start = v.at(inputs, step, ACTIVATION_BYTES)
                tokens = [v.at(start, row, stride) for row in range(len(totals))]
                dots = _dots(v, bits, instructions, v.at(group, 2 * WIDE), tokens, coming)
                scales = v.bfloat16_pairs(group)
                for token, held, halves in zip(tokens, totals, dots, strict=True):
                    own = v.repeat(v.load(v.at(token, GROUP), FLOAT))
                    for total, dot, scale in zip(held, halves, scales, strict=True):
                        v.add_product(total, b.sitofp(dot, FLOATS), b.fmul(scale, own))

    return Tile(emit, most, ACTIVATION_BYTES, group_bytes(bits))


def _dots(
    v: Vectors,
    bits: int,
    instructions: IntegerDot,
    words: Value,
    tokens: list[Value],
    coming: list[Value],
) -> list[list[Value]]:
    """Emit one group's integer dot products, as two vectors for each token."""
    b = v.builder
    is_signed = bits == 8 and instructions in ("avx2", "dotprod")  # These remove the addition.
    # A whole group of int4 products fits in 16 bits, so AVX2 widens their sums only once.
    is_narrow = (bits, instructions, LANES) == (4, "avx2", 8)
    starts = [
        INTS(None) if is_signed else v.repeat(v.load(v.at(token, GROUP + 4), INT))
        for token in tokens
    ]
    dots = [[_SHORTS(None) if is_narrow else start] * 2 for start in starts]
    for quad in range(GROUP // 4):
        for line in coming[quad * len(coming) // 8 : (quad + 1) * len(coming) // 8]:
            v.prefetch(line)  # In one burst, these would stall the arithmetic.
        word, part = divmod(quad, 8 // bits)
        halves = [v.load(v.at(words, 2 * word + half, 4 * LANES), INTS) for half in (0, 1)]
        if bits == 4:
            shift, low = INTS([4 * part] * LANES), INTS([0x0F0F0F0F] * LANES)
            halves = [b.and_(b.lshr(half, shift), low) for half in halves]
        for row, token in enumerate(tokens):
            four = v.repeat(v.load(v.at(token, quad, 4), INT))
            dots[row] = [
                b.add(total, _pairs(v, half, four))
                if is_narrow
                else _add_dot(v, instructions, is_signed, total, half, four)
                for total, half in zip(dots[row], halves, strict=True)
            ]
            if (instructions, LANES) == ("avx2", 8):  # Reordered sums would need more registers.
                dots[row] = list(map(v.pinned, dots[row]))
    if is_narrow:
        return [
            [_add_pairs(v, start, x) for x in row] for start, row in zip(starts, dots, strict=True)
        ]
    return dots


def _add_dot(
    v: Vectors, instructions: IntegerDot, is_signed: bool, total: Value, left: Value, right: Value
) -> Value:
    """Add to each lane the products of its four unsigned `left` and signed `right` bytes."""
    b, lanes = v.builder, total.type.count
    if instructions == "portable":
        for shift in (24, 16, 8, 0):
            up, down = INTS([shift] * LANES), INTS([24] * LANES)
            factors = b.lshr(b.shl(left, up), down), b.ashr(b.shl(right, up), down)
            total = b.add(total, b.mul(*factors))
        return total
    if lanes > _NATIVE_LANES[instructions]:
        half = lanes // 2
        halves = (
            [v.pick(each, each, range(start, start + half)) for each in (total, left, right)]
            for start in (0, half)
        )
        low, high = (_add_dot(v, instructions, is_signed, *each) for each in halves)
        return v.pick(low, high, range(lanes))
    if instructions == "dotprod":  # Both of its factors are signed. An int4 weight fits as it is.
        weights, inputs = (b.bitcast(each, ir.VectorType(BYTE, 16)) for each in (left, right))
        weights = b.xor(weights, weights.type([-128] * 16)) if is_signed else weights
        return v.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [total, weights, inputs])
    if instructions != "avx2":
        return v.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, [total, left, right])
    if is_signed:  # Sums of two full-range products would overflow 16 bits, so the signs move.
        signs = b.xor(b.bitcast(left, _BYTES), _BYTES([-128] * 32))
        left, right = (
            v.call("llvm.x86.avx2.psign.b", _BYTES, [x, signs])
            for x in (signs, b.bitcast(right, _BYTES))
        )
    return _add_pairs(v, total, _pairs(v, left, right))


def _pairs(v: Vectors, left: Value, right: Value) -> Value:
    """Return the 16-bit sums of each two neighbouring products of bytes."""
    factors = [v.builder.bitcast(each, _BYTES) for each in (left, right)]
    return v.call("llvm.x86.avx2.pmadd.ub.sw", _SHORTS, factors)


def _add_pairs(v: Vectors, total: Value, pairs: Value) -> Value:
    widened = v.call("llvm.x86.avx2.pmadd.wd", total.type, [pairs, _SHORTS([1] * 16)])
    return v.builder.add(total, widened)
