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
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.kernels.compiler import FEATURES, FLOAT_BYTES, LANES

Value = Any  # A Value is an LLVM value: a number, a vector or a pointer.

# These are LLVM's types. Calling one makes a constant: INT(3) is a three, and INTS(None) is zeros.
INDEX = ir.IntType(64)
INT = ir.IntType(32)
SHORT = ir.IntType(16)
BYTE = ir.IntType(8)
FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT, LANES)

VECTOR_BYTES = FLOAT_BYTES * LANES
# A matrix product computes this many outputs together. One token's sums for them fill two vectors,
# which are called the two halves.
PANEL_WIDTH = 2 * LANES
PANEL_ROW_BYTES = FLOAT_BYTES * PANEL_WIDTH

# These are the arguments of LLVM's prefetch instruction.
_FOR_READING = INT(0)
_INTO_L2 = INT(2)
_AS_DATA = INT(1)

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LN2_HIGH = 0.693359375  # This is ln 2 cut to a few bits, so that its small multiples are exact.
_EXP_SERIES_DEGREE = 7
_EXP_UNDERFLOW = -87  # For x below about this, exp(x) is less than the smallest normal float32.


def should_prefetch(tokens: int) -> bool:
    """Say whether a matrix product for this many tokens should prefetch its weights.

    Prefetching pays, except for a single token on AMD's Zen 4, whose hardware then streams the
    weights faster without it. Zen 4 is told from Zen 3, which does gain, by its AVX-512.
    """
    is_amd_with_avx512 = {"sse4a", "avx512f"} <= FEATURES
    return tokens > 1 or not is_amd_with_avx512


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

    def load_first(self, pointer: Value, count: Value) -> Value:
        """Load up to `count` floats into a vector, and fill its other lanes with zeros."""
        lane_numbers = INTS(list(range(LANES)))
        counts = self.broadcast(self.builder.trunc(count, INT))
        is_loaded = self.builder.icmp_signed("<", lane_numbers, counts)

        vector_pointer = self.builder.bitcast(pointer, FLOATS.as_pointer())
        alignment = INT(FLOAT_BYTES)
        arguments = [vector_pointer, alignment, is_loaded, FLOATS(None)]
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", FLOATS, arguments)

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

    def prefetch(self, pointer: Value) -> None:
        """Ask the CPU to fetch a cache line. An invalid address does no harm."""
        self.call("llvm.prefetch.p0", ir.VoidType(), [pointer, _FOR_READING, _INTO_L2, _AS_DATA])

    def broadcast(self, number: Value) -> Value:
        """Return a vector that has `number` in every lane."""
        zeros = ir.VectorType(number.type, LANES)(None)
        in_first_lane = self.builder.insert_element(zeros, number, INT(0))
        return self.shuffle(in_first_lane, in_first_lane, [0] * LANES)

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

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square matrix of LANES vectors.

        Transposing swaps each element's row index with its lane index. Each turn of the `while`
        loop swaps one bit of those two indices. It does so by exchanging lanes between each pair of
        rows whose indices differ only in that bit.
        """
        rows = list(rows)
        bit = 1
        while bit < LANES:
            # These lists say where each lane of the two new rows comes from. The number i means
            # lane i of `upper`, and LANES + i means lane i of `lower`.
            sources_for_upper = [
                (LANES + lane - bit) if (lane & bit) else lane for lane in range(LANES)
            ]
            sources_for_lower = [source + bit for source in sources_for_upper]
            for row in range(LANES):
                if row & bit:
                    continue
                upper = rows[row]
                lower = rows[row + bit]
                rows[row] = self.shuffle(upper, lower, sources_for_upper)
                rows[row + bit] = self.shuffle(upper, lower, sources_for_lower)
            bit *= 2
        return rows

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

    def pinned(self, value: Value) -> Value:
        """Return the x86 vector `value`, and keep LLVM from moving arithmetic across this point.

        This emits an empty piece of inline assembly that claims to rewrite the vector's register.
        """
        function_type = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(function_type, "", "=x,0", [value], side_effect=True)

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
        *,
        starts_at_zero: bool = False,
    ) -> Iterator[list[list[Value]]]:
        """Keep the floats [rows, PANEL_WIDTH] at `sums` in registers during the body of a `for`.

        A row of PANEL_WIDTH floats fills two vectors, so the body gets two variables for each row.
        The variables are loaded from `sums` before the body, or zeroed if `starts_at_zero`. They
        are stored to `sums` after it. The body is emitted once for each possible value of `rows`,
        from 1 to `max_rows`.
        """
        for row_count in self.cases(rows, max_rows):
            pointers = []
            for row in range(row_count):
                for half in (0, 1):
                    pointers.append(self.at(self.at(sums, row, stride), half, VECTOR_BYTES))

            zeros = FLOATS(None)
            totals = []
            for pointer in pointers:
                initial = zeros if starts_at_zero else self.load(pointer)
                totals.append(self.variable(initial))

            yield [totals[2 * row : 2 * row + 2] for row in range(row_count)]

            for pointer, total in zip(pointers, totals, strict=True):
                self.store(self.builder.load(total), pointer)
