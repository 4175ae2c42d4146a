"""Compiled steps for the work between a layer's matrix products. See nn/fused_cpu.py."""

import numpy as np

from eagle.kernels.cpu.block import block_of, cached_vector, position_of
from eagle.kernels.cpu.compiler import LANES, Array, floats, helper, start_of
from eagle.kernels.cpu.program import address_of, lazy_step, row_of, share_of, token_count, unpack
from eagle.kernels.cpu.vectors import FLOAT, FLOATS, Value, Vectors, constant, vector_loop

f32 = np.float32


def float_bits(value: float) -> int:
    """A step's arguments are integers, so a float goes as its bits."""
    return int(f32(value).view(np.int32))


@helper
def _normalize(vector: Array, weight: int, eps: int, out: Array) -> None:
    first = out[0]  # `out` lends its first number to hold the sum, and may be `vector` itself.
    _sum_squares((start_of(vector), len(vector), start_of(out)))
    squares, out[0] = out[0], first
    scale = f32(1 / np.sqrt(squares / len(vector) + np.int32(eps).view(f32)))
    weights = floats(weight, len(vector))
    for i in range(len(vector)):
        out[i] = vector[i] * scale * weights[i]


@lazy_step
def add_and_normalize(run: int, arguments: int, share: int) -> None:
    """Write `first + second` to `total`, and its RMS norm to `normed`.

    `second` may be -1, which adds nothing. A `weight` of 0 copies the sum in place of its norm.
    """
    first, second, total, normed, width, weight, eps = unpack(arguments, 7)
    for token in share_of(run, share, token_count(run)):
        sums, out = row_of(run, total, token, width), row_of(run, normed, token, width)
        if first != total:
            _copy(row_of(run, first, token, width), sums)
        if second >= 0:
            added = row_of(run, second, token, width)
            for i in range(width):
                sums[i] += added[i]
        if weight:
            _normalize(sums, weight, eps, out)
        else:
            _copy(sums, out)


@lazy_step
def keep(run: int, arguments: int, share: int) -> None:
    """Copy a buffer to the columns of another that begin at `start`."""
    source, target, start, width = unpack(arguments, 4)
    for token in share_of(run, share, token_count(run)):
        _copy(row_of(run, source, token, width), row_of(run, target, token, start + width)[start:])


@lazy_step
def gate(run: int, arguments: int, share: int) -> None:
    """Write silu(gate) * up to a scratch buffer. The source holds the gates, and then the ups."""
    source, target, width = unpack(arguments, 3)
    for token in share_of(run, share, token_count(run)):
        _gate((address_of(run, source, token), width, address_of(run, target, token)))


@lazy_step
def angles(run: int, arguments: int, share: int) -> None:
    """Write each token's cosines for RoPE, and then its sines."""
    target, half, table, amplitude = unpack(arguments, 4)
    block, frequencies, scale = block_of(run), floats(table, half), np.int32(amplitude).view(f32)
    for token in share_of(run, share, token_count(run)):
        out, row = row_of(run, target, token, 2 * half), token // block.tokens
        position = position_of(block, row, block.scratch - block.tokens + token % block.tokens)
        for i in range(half):
            angle = f32(position) * frequencies[i]
            out[i], out[half + i] = np.cos(angle) * scale, np.sin(angle) * scale


@lazy_step
def rotate_and_store(run: int, arguments: int, share: int) -> None:
    """Rotate the queries in place, and put the rotated keys and the values in the cache."""
    source, rotation, layer, heads, query_norm, key_norm, eps = unpack(arguments, 7)
    block = block_of(run)
    kv_heads, size, half = block.kv_heads, block.head_dim, block.head_dim // 2
    for token in share_of(run, share, token_count(run)):
        projected = row_of(run, source, token, (heads + 2 * kv_heads) * size)
        cos, row = row_of(run, rotation, token, size), token // block.tokens
        sin, slot = (
            cos[half:],
            block.lengths[row] + block.scratch - block.tokens + token % block.tokens,
        )
        for head in range(heads + 2 * kv_heads):
            vector = projected[head * size : (head + 1) * size]
            if head < heads + kv_heads:
                if query_norm:
                    _normalize(vector, query_norm if head < heads else key_norm, eps, vector)
                second = vector[half:]
                for i in range(half):
                    a, b = vector[i], second[i]
                    vector[i], second[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
            if head >= heads:
                part, own = divmod(head - heads, kv_heads)
                _copy(vector, floats(cached_vector(block, layer, part, row, own, slot), size))


@vector_loop
def _sum_squares(v: Vectors, values: Value, count: Value, out: Value) -> None:
    total = v.variable(FLOATS(None))
    for offset, rest in v.parts(count):
        part = v.load_first(v.at(values, offset), rest)
        v.add_product(total, part, part)
    lanes = [FLOAT(0), v.builder.load(total)]
    v.store(v.call(f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, lanes), v.at(out, 0))


@vector_loop
def _gate(v: Vectors, source: Value, width: Value, target: Value) -> None:
    b = v.builder
    for offset, rest in v.parts(width):
        gates, ups = (v.load_first(v.at(v.at(source, offset), width, n), rest) for n in (0, 4))
        is_positive = b.fcmp_ordered(">", gates, constant(0))
        small = v.exp(b.select(is_positive, b.fneg(gates), gates))
        sigmoid = b.fdiv(b.select(is_positive, constant(1), small), b.fadd(constant(1), small))
        v.store(b.fmul(b.fmul(gates, sigmoid), ups), v.at(target, offset))


@helper
def _copy(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]
