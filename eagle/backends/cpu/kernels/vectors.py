"""Write loops over LLVM's vectors, which LLVM adapts to the CPU.

numba's own vectorizer does not keep a block of sums in registers, so the inner loops are written
with this file. A function that takes a `Vectors` runs once, while its kernel is compiled, and each
call in it *emits* instructions. Its `Value`s stand for numbers that exist only when the kernel
runs.

There are therefore two kinds of loop. A `for` over a Python range emits its body several times,
which unrolls it. A `for` over `Vectors.loop` emits its body once, inside a real loop.

All addresses and strides count bytes. Nothing checks any bounds.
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
_EXP_UNDERFLOW = -87  # Below about this, exp(x) is less than the smallest normal float32.


def should_prefetch(tokens: int) -> bool:
    """Say whether a product for this many tokens should prefetch its weights.

    With one token there is little arithmetic in the way, and Zen 4 then streams the weights faster
    by itself. Zen 3 does not.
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

    The intrinsic's last argument is the tuple of integers that `emit` gets.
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
    - `inputs` is the address of the first token's inputs, and `input_stride` leads to the next's.
    - `weights` is the address of the panel's first step to multiply by.
    - `sums` is the address of the floats [tokens, PANEL_WIDTH] that the products are added to.
    - `prefetch_start` is the address of weights that will be needed later. Prefetching moves on
      from there by `prefetch_stride` with each step.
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
        """Load PANEL_WIDTH bfloat16 numbers as two vectors of floats.

        The numbers must be interleaved, so that 32-bit word n holds number n in its low bits and
        number n + LANES in its high bits. A bfloat16 is the high half of a float32, so one shift
        and one mask widen them all.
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
        """Broadcast the float32 whose bits an integer holds.

        A vector loop takes only integers, so that is how a kernel passes it a float.
        """
        number = self.builder.bitcast(self.builder.trunc(bits, INT), FLOAT)
        return self.broadcast(number)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Return the chosen `lanes` of two vectors.

        The second's lanes follow on from the first's.
        """
        lane_numbers = ir.VectorType(INT, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, lane_numbers)

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square matrix of LANES vectors.

        Transposing swaps each number's row with its lane. Each stage swaps one bit of the two, by
        exchanging lanes between the pairs of rows whose numbers differ only in that bit.
        """
        rows = list(rows)
        bit = 1
        while bit < LANES:
            upper_lanes = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            lower_lanes = [lane + bit for lane in upper_lanes]
            for row in range(LANES):
                if row & bit:
                    continue
                upper = rows[row]
                lower = rows[row + bit]
                rows[row] = self.shuffle(upper, lower, upper_lanes)
                rows[row + bit] = self.shuffle(upper, lower, lower_lanes)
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

        # A float32 near 1.5 * 2**23 has no bits for a fraction, so adding one rounds to an integer.
        # The sum's lowest bits then hold n + 127, which is the stored exponent of 2**n.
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
        """Pass an x86 vector through a barrier that LLVM cannot move arithmetic across.

        The barrier is an empty piece of assembly that claims to rewrite the vector's register.
        """
        function_type = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(function_type, "", "=x,0", [value], side_effect=True)

    def call(self, name: str, result_type: Any, arguments: Sequence[Value]) -> Value:
        """Call one of LLVM's intrinsics, or a function of the C library, by its name."""
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def loop(self, count: Value) -> Iterator[Value]:
        """Emit a loop of `count` turns around the body of a `for`, and yield the turn's index."""
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def loop_over_floats(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over `count` floats that takes one vector in each turn.

        It yields the vector's offset in bytes, and the number of floats from there to the end.
        """
        builder = self.builder
        vector_count = builder.udiv(builder.add(count, INDEX(LANES - 1)), INDEX(LANES))
        for index in self.loop(vector_count):
            offset = builder.mul(index, INDEX(VECTOR_BYTES))
            remaining = builder.sub(count, builder.mul(index, INDEX(LANES)))
            yield offset, remaining

    def cases(self, value: Value, max_value: int) -> Iterator[int]:
        """Emit a switch on `value`, with the body of a `for` as each case from 1 to `max_value`.

        The body gets its case as a Python int, so it can unroll loops by that number.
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

        The body gets two variables for each row, and is emitted once for each possible number of
        rows. The variables are loaded before it, unless `starts_at_zero`, and are stored after it.
        """
        for row_count in self.cases(rows, max_rows):
            pointers = []
            for row in range(row_count):
                for half in (0, 1):
                    pointers.append(self.at(self.at(sums, row, stride), half, VECTOR_BYTES))

            totals = []
            for pointer in pointers:
                initial = FLOATS(None) if starts_at_zero else self.load(pointer)
                totals.append(self.variable(initial))

            yield [totals[2 * row : 2 * row + 2] for row in range(row_count)]

            for pointer, total in zip(pointers, totals, strict=True):
                self.store(self.builder.load(total), pointer)
