"""The inner loop of a product of int8 or int4 weights and int8 activations.

The input channels are cut into groups of GROUP. Within a group, each output's weights share one
scale, and each token's activations share one scale. Each step of the loop takes one group:

    sums += dot(integer weights, integer activations) * weight scale * activation scale

The dot product is an exact integer, so every instruction set gives the same result.

A *panel* holds the weights of PANEL_WIDTH outputs. One group of one panel is stored as PANEL_WIDTH
scales, followed by 32-bit words [words, PANEL_WIDTH]. The scales are in bfloat16, unless a
checkpoint's own scales need another type.

A word holds the weights of one output for consecutive inputs. In int8 it holds four. In int4 it
holds eight: the first four in the low halves of its bytes, and the next four in the high halves.

x86's instructions multiply an unsigned byte by a signed byte. So each weight is stored with an
offset of half its range (128 or 8), which makes it unsigned. That adds `offset * sum(activations)`
to every dot product. One group of activations is therefore stored as its int8 values, its float32
scale, and an int32 *correction* that cancels this term.

A *quad* is four consecutive inputs. One lane of a vector holds one output's weights for a quad, or
that output's sum. A panel's outputs fill two vectors, with LANES outputs in each.

The functions here emit LLVM instructions through a `Vectors`, while a kernel is being compiled.
`vectors.at(address, count, stride=1)` is the pointer that lies `count * stride` bytes past
`address`.
"""

from llvmlite import ir

from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    FLOAT_BYTES,
    LANES,
    REGISTERS,
    IntegerDot,
    shared_helper,
)
from eagle.backends.cpu.kernels.float_tile import ITEM_BYTES, load_as_floats
from eagle.backends.cpu.kernels.vectors import (
    BYTE,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    PANEL_WIDTH,
    SHORT,
    VECTOR_BYTES,
    Tile,
    Value,
    Vectors,
    int_constant,
    should_prefetch,
)

GROUP = 32
SCALE_TYPES = ("bfloat16", "float16", "float32")
# These three constants give the layout of one group of activations, in bytes.
SCALE_OFFSET = GROUP
CORRECTION_OFFSET = SCALE_OFFSET + FLOAT_BYTES
ACTIVATION_GROUP_BYTES = CORRECTION_OFFSET + 4

# A quad is four consecutive inputs, which one instruction multiplies and adds up in each lane.
_QUAD = 4
_QUADS_PER_GROUP = GROUP // _QUAD
_LANES_PER_INSTRUCTION = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8, "dotprod": 4}
_AVX2_BYTES = ir.VectorType(BYTE, 32)
_AVX2_SHORTS = ir.VectorType(SHORT, 16)
_NEON_BYTES = ir.VectorType(BYTE, 16)
_LOW_HALF_OF_EACH_BYTE = 0x0F0F0F0F
_TOP_BIT = -128  # Flipping this bit of a stored int8 weight removes its offset of 128.


@shared_helper
def weight_group_bytes(bits: int, scale_bytes: int) -> int:
    """Return the size of one group of one panel: its scales and its integer weights."""
    return PANEL_WIDTH * (scale_bytes + GROUP * bits // 8)


def integer_tile(bits: int, instructions: IntegerDot, scale_type: str) -> Tile:
    """Return the inner loop for weights of 8 or 4 `bits`, using `instructions` for dot products."""
    # Each token needs registers for its sums and its dot products. That limits how many tokens one
    # pass of the loop can multiply. With only 16 registers the limit is lower for int8, whose dot
    # products need more temporary vectors on AVX2.
    max_tokens = 4 if REGISTERS == 16 and bits == 8 else 6
    scale_bytes = ITEM_BYTES[scale_type]
    group_bytes = weight_group_bytes(bits, scale_bytes)
    cache_lines_per_group = group_bytes // CACHE_LINE_BYTES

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
        # `token_count` is known only when the kernel runs, so this loop emits one version of its
        # body for each possible value. `totals` holds two vectors of sums for each token.
        for totals in vectors.sums_in_registers(token_count, max_tokens, sums):
            tile_tokens = len(totals)
            prefetch_count = cache_lines_per_group if should_prefetch(tile_tokens) else 0
            # A step's prefetches are spaced evenly over its `prefetch_stride` bytes.
            prefetch_gap = vectors.builder.sdiv(
                prefetch_stride, prefetch_stride.type(cache_lines_per_group)
            )

            for step in vectors.loop(step_count):
                group = vectors.at(weights, step, group_bytes)
                later_weights = vectors.at(prefetch_start, step, prefetch_stride)
                to_prefetch = [
                    vectors.at(later_weights, cache_line, prefetch_gap)
                    for cache_line in range(prefetch_count)
                ]
                first_activations = vectors.at(inputs, step, ACTIVATION_GROUP_BYTES)
                activations = [
                    vectors.at(first_activations, token, input_stride)
                    for token in range(tile_tokens)
                ]

                words = vectors.at(group, PANEL_WIDTH * scale_bytes)
                dots = _group_dots(vectors, bits, instructions, words, activations, to_prefetch)
                weight_scales = load_as_floats(vectors, group, scale_type)
                for token in range(tile_tokens):
                    _add_scaled(
                        vectors, totals[token], dots[token], weight_scales, activations[token]
                    )

    return Tile(
        emit, max_tokens, input_step_bytes=ACTIVATION_GROUP_BYTES, weight_step_bytes=group_bytes
    )


def _add_scaled(
    vectors: Vectors,
    totals: list[Value],
    dots: list[Value],
    weight_scales: list[Value],
    activations: Value,
) -> None:
    """Add `dots * weight_scales * activation_scale` to `totals`, for one token.

    `activations` points to the token's group of activations, which holds the activation scale.
    Each list holds two vectors, which together cover the PANEL_WIDTH outputs.
    """
    activation_scale = vectors.broadcast(vectors.load(vectors.at(activations, SCALE_OFFSET), FLOAT))
    for total, dot, weight_scale in zip(totals, dots, weight_scales, strict=True):
        dot_as_float = vectors.builder.sitofp(dot, FLOATS)
        scale = vectors.builder.fmul(weight_scale, activation_scale)
        vectors.add_product(total, dot_as_float, scale)


def _group_dots(
    vectors: Vectors,
    bits: int,
    instructions: IntegerDot,
    words: Value,
    activations: list[Value],
    to_prefetch: list[Value],
) -> list[list[Value]]:
    """Emit one group's integer dot products, of each token with each of a panel's outputs.

    Return two vectors for each token, each of which covers half of the outputs.

    `words` points to the group's weights, and `activations` to each token's group of activations.
    `to_prefetch` holds the addresses of the cache lines to prefetch meanwhile.
    """
    # A CPU with AVX-512 may use "avx2" dot products too, but its vectors have 16 lanes.
    is_256_bit_avx2 = instructions == "avx2" and LANES == 8
    # In these cases the weights' offset is removed as they are read, so no correction is needed.
    removes_offset = bits == 8 and instructions in ("avx2", "dotprod")
    # A whole group of int4 products fits in 16 bits, so AVX2 widens their sums once, at the end.
    sums_in_16_bits = bits == 4 and is_256_bit_avx2

    corrections = []
    dots = []
    for token_activations in activations:
        if removes_offset:
            correction = INTS(None)  # This is a vector of zeros.
        else:
            pointer = vectors.at(token_activations, CORRECTION_OFFSET)
            correction = vectors.broadcast(vectors.load(pointer, INT))
        corrections.append(correction)
        # The sums start at the correction. 16-bit sums start at zero, and get it at the end.
        initial = _AVX2_SHORTS(None) if sums_in_16_bits else correction
        dots.append([initial, initial])

    for quad in range(_QUADS_PER_GROUP):
        # The prefetches are spread over the quads, because a burst would stall the arithmetic.
        first_line = quad * len(to_prefetch) // _QUADS_PER_GROUP
        end_line = (quad + 1) * len(to_prefetch) // _QUADS_PER_GROUP
        for line in to_prefetch[first_line:end_line]:
            vectors.prefetch_weights(line)

        weight_halves = _load_quad_of_weights(vectors, bits, words, quad)
        for token_activations, token_dots in zip(activations, dots, strict=True):
            four_inputs = vectors.load(vectors.at(token_activations, quad, _QUAD), INT)
            inputs = vectors.broadcast(four_inputs)
            for half, weights in enumerate(weight_halves):
                total = token_dots[half]
                if sums_in_16_bits:
                    total = vectors.builder.add(total, _pair_sums(vectors, weights, inputs))
                else:
                    total = _add_dot(vectors, instructions, removes_offset, total, weights, inputs)
                token_dots[half] = total

            if is_256_bit_avx2:
                # LLVM would reorder these sums in a way that needs more registers than AVX2 has.
                token_dots[:] = [vectors.pinned(total) for total in token_dots]

    if sums_in_16_bits:
        for correction, token_dots in zip(corrections, dots, strict=True):
            token_dots[:] = [_add_widened(vectors, correction, total) for total in token_dots]
    return dots


def _load_quad_of_weights(vectors: Vectors, bits: int, words: Value, quad: int) -> list[Value]:
    """Load a panel's weights for quad number `quad` of the group whose weights are at `words`.

    Each lane holds one output's weights for those four inputs, a byte each. The result is two
    vectors, each of which covers half of the panel's outputs.
    """
    quads_per_word = 8 // bits
    word, quad_in_word = divmod(quad, quads_per_word)
    word_vectors = [
        vectors.load(vectors.at(words, 2 * word + half, VECTOR_BYTES), INTS) for half in (0, 1)
    ]
    if bits == 8:
        return word_vectors

    # In int4 a word holds two quads: one in each byte's low four bits, and one in its high four.
    shift = int_constant(bits * quad_in_word)
    mask = int_constant(_LOW_HALF_OF_EACH_BYTE)
    return [
        vectors.builder.and_(vectors.builder.lshr(vector, shift), mask) for vector in word_vectors
    ]


def _add_dot(
    vectors: Vectors,
    instructions: IntegerDot,
    removes_offset: bool,
    total: Value,
    weights: Value,
    inputs: Value,
) -> Value:
    """Return `total` plus, in each lane, the dot product of four weights and four inputs.

    The weights are unsigned bytes as they are stored, and the inputs are signed bytes. With
    `removes_offset`, 128 is subtracted from each weight first. That flag is set only for int8
    weights on "avx2" or "dotprod", so the other instructions ignore it.
    """
    if instructions == "portable":
        return _add_dot_portably(vectors, total, weights, inputs)

    lanes = total.type.count
    if lanes > _LANES_PER_INSTRUCTION[instructions]:
        # The instruction takes narrower vectors, so the lower and the upper lanes go separately.
        results = []
        for part in (range(lanes // 2), range(lanes // 2, lanes)):
            part_total = vectors.shuffle(total, total, part)
            part_weights = vectors.shuffle(weights, weights, part)
            part_inputs = vectors.shuffle(inputs, inputs, part)
            results.append(
                _add_dot(
                    vectors, instructions, removes_offset, part_total, part_weights, part_inputs
                )
            )
        return vectors.shuffle(results[0], results[1], range(lanes))

    if instructions == "dotprod":
        return _add_dot_on_arm(vectors, removes_offset, total, weights, inputs)
    if instructions == "avx2":
        return _add_dot_with_avx2(vectors, removes_offset, total, weights, inputs)
    vnni_instruction = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return vectors.call(vnni_instruction, total.type, [total, weights, inputs])


def _add_dot_portably(vectors: Vectors, total: Value, weights: Value, inputs: Value) -> Value:
    """Add each lane's dot product of four weights and four inputs to `total`, a byte at a time."""
    builder = vectors.builder
    to_the_bottom = int_constant(24)
    for shift in (24, 16, 8, 0):
        # Shifting a byte to the top of its lane and then to the bottom isolates it. The activations
        # are signed, so they use `ashr`, which extends the sign.
        to_the_top = int_constant(shift)
        weight = builder.lshr(builder.shl(weights, to_the_top), to_the_bottom)
        activation = builder.ashr(builder.shl(inputs, to_the_top), to_the_bottom)
        total = builder.add(total, builder.mul(weight, activation))
    return total


def _add_dot_on_arm(
    vectors: Vectors, removes_offset: bool, total: Value, weights: Value, inputs: Value
) -> Value:
    """Add each lane's dot product of four weights and four inputs to `total`, with ARM's `sdot`.

    `sdot` reads both factors as signed bytes, but a stored int8 weight can reach 255. So with
    `removes_offset`, this function flips each weight's top bit, which subtracts the offset of 128.
    A stored int4 weight is at most 15, so it fits a signed byte and keeps its offset.
    """
    weights = vectors.builder.bitcast(weights, _NEON_BYTES)
    inputs = vectors.builder.bitcast(inputs, _NEON_BYTES)
    if removes_offset:
        weights = vectors.builder.xor(weights, _NEON_BYTES([_TOP_BIT] * _NEON_BYTES.count))
    return vectors.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [total, weights, inputs])


def _add_dot_with_avx2(
    vectors: Vectors, removes_offset: bool, total: Value, weights: Value, inputs: Value
) -> Value:
    """Add each lane's dot product of four weights and four inputs to `total`, with AVX2.

    AVX2 first adds up pairs of products in 16 bits. `removes_offset` is set for int8 weights.
    """
    if removes_offset:
        # The sum of two products could overflow 16 bits, because a stored weight can be 255. So the
        # offset is removed, which makes the weights signed. The instruction needs them unsigned, so
        # their signs move to the inputs: w * x equals abs(w) * (sign(w) * x).
        top_bits = _AVX2_BYTES([_TOP_BIT] * _AVX2_BYTES.count)
        signed = vectors.builder.xor(vectors.builder.bitcast(weights, _AVX2_BYTES), top_bits)
        inputs = vectors.builder.bitcast(inputs, _AVX2_BYTES)
        weights = vectors.call("llvm.x86.avx2.psign.b", _AVX2_BYTES, [signed, signed])
        inputs = vectors.call("llvm.x86.avx2.psign.b", _AVX2_BYTES, [inputs, signed])
    return _add_widened(vectors, total, _pair_sums(vectors, weights, inputs))


def _pair_sums(vectors: Vectors, weights: Value, inputs: Value) -> Value:
    """Multiply unsigned by signed bytes, and add each two neighbouring products in 16 bits."""
    factors = [vectors.builder.bitcast(factor, _AVX2_BYTES) for factor in (weights, inputs)]
    return vectors.call("llvm.x86.avx2.pmadd.ub.sw", _AVX2_SHORTS, factors)


def _add_widened(vectors: Vectors, total: Value, pair_sums: Value) -> Value:
    """Return `total` plus, in each 32-bit lane, that lane's two 16-bit `pair_sums`."""
    ones = _AVX2_SHORTS([1] * _AVX2_SHORTS.count)
    widened = vectors.call("llvm.x86.avx2.pmadd.wd", total.type, [pair_sums, ones])
    return vectors.builder.add(total, widened)
