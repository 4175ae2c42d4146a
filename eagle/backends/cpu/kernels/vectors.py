"""Helpers for writing SIMD loops in LLVM's vector types, which LLVM compiles for the CPU at hand.

numba's own vectorizer does not keep a block of sums in registers, so the inner loops are written
with this file. A function that takes a `Vectors` runs once, while its kernel is compiled, and each
call in it *emits* instructions. Its `Value`s stand for numbers that exist only when the kernel
runs.

There are therefore two kinds of loop. A `for` over a Python range emits its body several times,
which unrolls it. A `for` over `Vectors.loop` emits its body once, inside a real loop.

A vector holds LANES numbers. A matrix product works on *panels*, each of which holds the weights of
PANEL_WIDTH outputs. All addresses and strides count bytes. Nothing checks any bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.kernels.compiler import FEATURES, FLOAT_BYTES, LANES, helper

Value = Any  # A Value is an LLVM value: a number, a vector or a pointer.

# These are LLVM's types. Calling one makes a constant: INT(3) is a three, and INTS(None) is zeros.
INDEX = ir.IntType(64)
INT = ir.IntType(32)
SHORT = ir.IntType(16)
BYTE = ir.IntType(8)
FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT, LANES)
BYTES = ir.VectorType(BYTE, LANES)
_ZEROS = FLOATS(None)

VECTOR_BYTES = FLOAT_BYTES * LANES
# A matrix product computes this many outputs together. One token's sums for them fill two vectors,
# which are called the two halves.
PANEL_WIDTH = 2 * LANES
PANEL_ROW_BYTES = FLOAT_BYTES * PANEL_WIDTH

# These are the arguments of LLVM's prefetch instruction.
_FOR_READING = INT(0)
_FOR_WRITING = INT(1)
_INTO_L1 = INT(3)
_INTO_L2 = INT(2)
_AS_DATA = INT(1)

# AMD's CPUs are told apart by their instructions. Only they have SSE4a, Zen 4 adds AVX-512, and
# Zen 5 adds VP2INTERSECT.
_IS_ZEN_5 = {"sse4a", "avx512vp2intersect"} <= FEATURES
_IS_ZEN_4 = {"sse4a", "avx512f"} <= FEATURES and not _IS_ZEN_5

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LN2_HIGH = 0.693359375  # This is ln 2 cut to a few bits, so that its small multiples are exact.
_EXP_SERIES_DEGREE = 7
_LOG_SERIES_DEGREE = 9
_SQRT_HALF_BITS = 0x3F3504F3  # These are the bits of the float32 sqrt(1/2).
_EXP_UNDERFLOW = -87  # For x below about this, exp(x) is less than the smallest normal float32.


def should_prefetch(tokens: int) -> bool:
    """Say whether a matrix product for this many tokens should prefetch its weights.

    Prefetching pays, except for a single token on AMD's Zen 4, whose hardware then streams the
    weights faster without it.
    """
    return tokens > 1 or not _IS_ZEN_4


@helper
def bits_of(number: np.float32) -> int:
    """Return a float32's bits, for a `vector_loop` to read with `Vectors.broadcast_bits`."""
    return np.int64(np.float32(number).view(np.int32))  # type: ignore[return-value]


def constant(number: float) -> Value:
    """Return a vector of floats that has `number` in every lane."""
    return FLOATS([float(number)] * LANES)


def int_constant(number: int) -> Value:
    """Return a vector of 32-bit integers that has `number` in every lane."""
    return INTS([number] * LANES)


def vector_loop(emit: Callable[..., None]) -> Any:
    """Turn `emit(vectors, a, b, ...)` into a function that a kernel calls as `f((a, b, ...))`.

    The arguments are 64-bit integers. They come as one tuple, because the signature of a numba
    intrinsic must have a fixed number of parameters.
    """
    return intrinsic(lambda typing_context, integers: typed_loop(emit, integers))


def typed_loop(emit: Callable[..., None], *argument_types: Any) -> Any:
    """Return the signature and the code generator that numba needs to make `emit` an intrinsic.

    The intrinsic's last argument must be a tuple of integers, which become the arguments of `emit`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = cgutils.unpack_tuple(builder, values[-1])
        emit(Vectors(builder), *integers)
        return context.get_dummy_value()

    tuple_type = numba.types.UniTuple(numba.int64, len(argument_types[-1]))
    signature = numba.void(*argument_types[:-1], tuple_type)
    return signature, generate


class Tile(NamedTuple):
    """The inner loop of a matrix product, which multiplies a few tokens by a part of one panel.

    A panel holds the weights of PANEL_WIDTH outputs. The loop walks along the inputs in steps. A
    step is one input for floats, and one group of inputs for integers.

    `emit` takes a `Vectors`, and then these integers:

    - `tokens` and `steps` are the numbers of tokens and of steps.
    - `inputs` is the address of the first token's inputs, and `input_stride` is the bytes from one
      token's inputs to the next token's.
    - `weights` is the address of the panel's weights for the first step.
    - `sums` is the address of the floats [tokens, PANEL_WIDTH] that the products are added to.
    - `prefetch_start` is the address of weights that will be needed later. Each step prefetches
      `prefetch_stride` bytes further on than the step before.
    """

    emit: Callable[..., None]
    max_tokens: int
    input_step_bytes: int
    """One step reads this many bytes of each token's inputs."""
    weight_step_bytes: int
    """One step reads this many bytes of the panel."""


class Vectors:
    """Emits vector instructions and loops through an llvmlite `builder`."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Value, count: Value | int, stride: Value | int = 1) -> Value:
        """Return the pointer `address + count * stride`. `address` is an integer or a pointer."""
        if isinstance(count, int):
            count = INDEX(count)
        if isinstance(stride, int):
            stride = INDEX(stride)
        if address.type == INDEX:
            address = self.builder.inttoptr(address, BYTE.as_pointer())
        return self.builder.gep(address, [self.builder.mul(count, stride)])

    def load(self, pointer: Value, kind: Any = FLOATS) -> Value:
        """Load a value of the type `kind` from a pointer, which need not be aligned."""
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def load_first(self, pointer: Value, count: Value, filling: Value = _ZEROS) -> Value:
        """Load up to `count` 32-bit numbers into a vector of the same type as `filling`.

        The other lanes are taken from `filling`, which by default is float zeros.
        """
        kind = filling.type
        counts = self.broadcast(self.builder.trunc(count, INT), kind.count)
        lane_numbers = counts.type(list(range(kind.count)))
        is_loaded = self.builder.icmp_signed("<", lane_numbers, counts)

        vector_pointer = self.builder.bitcast(pointer, kind.as_pointer())
        alignment = INT(FLOAT_BYTES)
        arguments = [vector_pointer, alignment, is_loaded, filling]
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, arguments)

    def load_first_bfloat16(self, pointer: Value, count: Value) -> Value:
        """Do what `load_first` does for bfloat16 numbers, and widen them. `count` must be even."""
        # AVX2 can mask only whole 32-bit words, so the numbers are loaded in pairs.
        pair_count = self.builder.ashr(count, INDEX(1))
        pairs = self.load_first(pointer, pair_count, filling=ir.VectorType(INT, LANES // 2)(None))
        numbers = self.builder.bitcast(pairs, ir.VectorType(SHORT, LANES))
        # A bfloat16 is the high half of a float32.
        bits = self.builder.shl(self.builder.zext(numbers, INTS), int_constant(16))
        return self.builder.bitcast(bits, FLOATS)

    def load_bfloat16_halves(self, pointer: Value) -> list[Value]:
        """Load PANEL_WIDTH bfloat16 numbers as two vectors of float32.

        The numbers must be interleaved, so that 32-bit word n holds number n in its low bits and
        number n + LANES in its high bits. A bfloat16 is the high half of a float32, so a shift
        gives the first vector, and a mask gives the second.
        """
        words = self.load(pointer, INTS)
        first_half = self.builder.shl(words, int_constant(16))
        second_half = self.builder.and_(words, int_constant(-(2**16)))
        return [self.builder.bitcast(half, FLOATS) for half in (first_half, second_half)]

    def store(self, value: Value, pointer: Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(
        self, pointer: Value, level: Value = _INTO_L2, purpose: Value = _FOR_READING
    ) -> None:
        """Ask the CPU to fetch a cache line. An invalid address does no harm."""
        self.call("llvm.prefetch.p0", ir.VoidType(), [pointer, purpose, level, _AS_DATA])

    def prefetch_weights(self, pointer: Value) -> None:
        """Ask the CPU to fetch a cache line of a weight matrix.

        Weights are fetched well ahead of their use. Zen 5's L1 cache is large enough to keep them
        until then. On other CPUs they would push out data that is in use, so they wait in L2.
        """
        self.prefetch(pointer, _INTO_L1 if _IS_ZEN_5 else _INTO_L2)

    def prefetch_for_writing(self, pointer: Value) -> None:
        """Ask the CPU to take a cache line away from any other core that holds a copy."""
        self.prefetch(pointer, _INTO_L1, _FOR_WRITING)

    def broadcast(self, number: Value, lanes: int = LANES) -> Value:
        """Return a vector that has `number` in every lane."""
        zeros = ir.VectorType(number.type, lanes)(None)
        in_first_lane = self.builder.insert_element(zeros, number, INT(0))
        return self.shuffle(in_first_lane, in_first_lane, [0] * lanes)

    def broadcast_bits(self, bits: Value) -> Value:
        """Reinterpret the integer `bits` as a float32, and return a vector with it in every lane.

        A `vector_loop` takes only integers, so a kernel passes it a float as that float's bits.
        """
        number = self.builder.bitcast(self.builder.trunc(bits, INT), FLOAT)
        return self.broadcast(number)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Return the chosen `lanes` of two vectors.

        The lanes of `first` are numbered from 0, and the numbering continues through `second`.
        """
        lane_numbers = ir.VectorType(INT, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, lane_numbers)

    def sum_of_each(self, rows: Sequence[Value]) -> Value:
        """Take LANES vectors, and return a vector whose lane i is the sum of vector i's lanes.

        Each turn of the `while` loop halves the number of vectors. It adds the lanes whose indices
        differ only in one bit, and packs the results for two vectors into one. Every vector's lanes
        are added in the same order, so a sum does not depend on the vector's place in `rows`.
        """
        bit = LANES // 2
        while bit:
            # In these lists, the number i means lane i of the first vector of a pair, and LANES + i
            # means lane i of the second.
            own_lanes = [LANES + lane if lane & bit else lane for lane in range(LANES)]
            partner_lanes = [lane ^ bit for lane in own_lanes]
            merged = []
            for first, second in zip(rows[:bit], rows[bit:], strict=True):
                own = self.shuffle(first, second, own_lanes)
                partner = self.shuffle(first, second, partner_lanes)
                merged.append(self.builder.fadd(own, partner))
            rows = merged
            bit //= 2
        return rows[0]

    def larger(self, first: Value, second: Value) -> Value:
        """Return the larger float of each lane. If either is NaN, the result is `second`."""
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def maximum(self, vector: Value) -> Value:
        """Return a vector that has the largest of `vector`'s floats in every lane."""
        bit = LANES // 2
        while bit:
            partners = self.shuffle(vector, vector, [lane ^ bit for lane in range(LANES)])
            vector = self.larger(vector, partners)
            bit //= 2
        return vector

    def variable(self, initial: Value) -> Value:
        """Return a variable for `builder.load` and `builder.store`. LLVM puts it in a register."""
        return cgutils.alloca_once_value(self.builder, initial)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        """Return `left * right + addend`, rounded only once if the CPU can fuse the two."""
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, [left, right, addend])

    def add_product(self, total: Value, left: Value, right: Value) -> None:
        """Add `left * right` to the variable `total`."""
        self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)

    def exp(self, x: Value) -> Value:
        """Return exp(x), for x <= 0.

        With n = round(x / ln 2) and r = x - n ln 2, exp(x) is 2**n * exp(r). The remainder r is
        small, so a short Taylor series gives exp(r).
        """
        builder = self.builder

        # A float32 near 1.5 * 2**23 has no bits for a fraction, so adding `rounder` rounds x / ln 2
        # to the integer n. The sum's lowest bits then hold n + 127, which is the exponent field of
        # 2**n.
        rounder = constant(1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
        shifted = self.multiply_add(x, constant(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)

        # n ln 2 is subtracted in two parts, so that the larger part has no rounding error.
        remainder = self.multiply_add(n, constant(-_LN2_HIGH), x)
        remainder = self.multiply_add(n, constant(-(math.log(2) - _LN2_HIGH)), remainder)

        series = constant(1 / math.factorial(_EXP_SERIES_DEGREE))
        for power in reversed(range(_EXP_SERIES_DEGREE)):
            series = self.multiply_add(series, remainder, constant(1 / math.factorial(power)))

        exponent_bits = builder.shl(builder.bitcast(shifted, INTS), int_constant(_MANTISSA_BITS))
        power_of_two = builder.bitcast(exponent_bits, FLOATS)
        underflows = builder.fcmp_ordered("<", x, constant(_EXP_UNDERFLOW))
        return builder.select(underflows, constant(0), builder.fmul(series, power_of_two))

    def log(self, x: Value) -> Value:
        """Return log(x), for a positive x that is a normal float32.

        With x = 2**n * m, log(x) is n ln 2 + log(m). n is chosen so that m lies near 1. With
        s = (m - 1) / (m + 1), log(m) is then the short series 2 * (s + s**3 / 3 + s**5 / 5 + ...).
        """
        builder = self.builder
        # Subtracting the bits of sqrt(1/2) leaves n in the exponent field, for the m that lies
        # between sqrt(1/2) and sqrt(2).
        bits = builder.bitcast(x, INTS)
        offset_bits = builder.sub(bits, int_constant(_SQRT_HALF_BITS))
        n = builder.ashr(offset_bits, int_constant(_MANTISSA_BITS))
        m_bits = builder.sub(bits, builder.shl(n, int_constant(_MANTISSA_BITS)))
        m = builder.bitcast(m_bits, FLOATS)

        s = builder.fdiv(builder.fsub(m, constant(1)), builder.fadd(m, constant(1)))
        s_squared = builder.fmul(s, s)
        series = constant(2 / _LOG_SERIES_DEGREE)
        for power in reversed(range(1, _LOG_SERIES_DEGREE, 2)):
            series = self.multiply_add(series, s_squared, constant(2 / power))
        log_m = builder.fmul(series, s)
        return self.multiply_add(builder.sitofp(n, FLOATS), constant(math.log(2)), log_m)

    def pinned(self, value: Value) -> Value:
        """Return the vector `value`, and on x86 keep LLVM from moving arithmetic across this point.

        LLVM may reorder a loop's arithmetic so that it needs more registers than the CPU has. To
        prevent that, this emits an empty piece of assembly that claims to rewrite the vector.
        """
        if "avx2" not in FEATURES:
            return value
        function_type = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(function_type, "", "=v,0", [value], side_effect=True)

    def call(self, name: str, result_type: Any, arguments: Sequence[Value]) -> Value:
        """Call one of LLVM's intrinsics, or a function of the C library, by its name."""
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def loop(self, count: Value) -> Iterator[Value]:
        """Emit a loop that runs `count` times. Use it as `for index in vectors.loop(count)`."""
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def loop_over_floats(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over `count` floats that handles one vector in each iteration.

        It yields the vector's offset in bytes, and the number of floats from there to the end.
        """
        builder = self.builder
        vector_count = builder.udiv(builder.add(count, INDEX(LANES - 1)), INDEX(LANES))
        for index in self.loop(vector_count):
            offset = builder.mul(index, INDEX(VECTOR_BYTES))
            remaining = builder.sub(count, builder.mul(index, INDEX(LANES)))
            yield offset, remaining

    def cases(self, value: Value, max_value: int) -> Iterator[int]:
        """Emit a switch on `value`, with a case for each number from 1 to `max_value`.

        Use it as `for case in vectors.cases(...)`. The body of that `for` is emitted once for each
        case. `case` is a Python int, so the body can unroll loops by that number.
        """
        after_switch = self.builder.append_basic_block()
        switch = self.builder.switch(value, after_switch)
        for number in range(1, max_value + 1):
            case = self.builder.append_basic_block()
            switch.add_case(INDEX(number), case)
            self.builder.position_at_end(case)
            yield number
            self.builder.branch(after_switch)
        self.builder.position_at_end(after_switch)

    def sums_in_registers(
        self,
        rows: Value,
        max_rows: int,
        sums: Value,
        stride: Value | int = PANEL_ROW_BYTES,
    ) -> Iterator[list[list[Value]]]:
        """Keep the floats [rows, PANEL_WIDTH] at `sums` in registers during the body of a `for`.

        A row of PANEL_WIDTH floats fills two vectors, so the body gets two variables for each row.
        The variables are loaded from `sums` before the body, and are stored there after it. The
        body is emitted once for each possible value of `rows`, from 1 to `max_rows`.
        """
        for row_count in self.cases(rows, max_rows):
            pointers = []
            for row in range(row_count):
                for half in (0, 1):
                    pointers.append(self.at(self.at(sums, row, stride), half, VECTOR_BYTES))

            totals = [self.variable(self.load(pointer)) for pointer in pointers]
            yield [totals[2 * row : 2 * row + 2] for row in range(row_count)]

            for pointer, total in zip(pointers, totals, strict=True):
                self.store(self.builder.load(total), pointer)
