"""Write loops over LLVM's vectors, which LLVM adapts to the CPU.

numba's own vectorizer does not keep a block of sums in registers, so the inner loops are written
with this. All addresses and strides are integers that count bytes. Nothing checks any bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.kernels.compiler import FEATURES, LANES

Value = Any  # An LLVM value.
INDEX, INT, SHORT, BYTE, FLOAT = (*map(ir.IntType, (64, 32, 16, 8)), ir.FloatType())
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
WIDE = 2 * LANES  # The outputs in a row of sums, which takes two registers.
_INTO_L2 = INT(2)


def prefetches(tokens: int) -> bool:
    """With no arithmetic in the way, Zen 4 streams weights faster by itself. Zen 3 does not."""
    return tokens > 1 or not {"sse4a", "avx512f"} <= FEATURES


def constant(number: float) -> Value:
    return FLOATS([float(number)] * LANES)


def vector_loop(emit: Callable[..., None]) -> Any:
    """Make `emit(Vectors, *integers)` callable from a kernel, with one tuple of those integers."""

    return intrinsic(lambda typing, integers: typed_loop(emit, integers))


def typed_loop(emit: Callable[..., None], *arguments: Any) -> Any:
    """Return what an intrinsic must return for a loop whose last argument is its integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit(Vectors(builder), *cgutils.unpack_tuple(builder, values[-1]))
        return context.get_dummy_value()

    *others, integers = arguments
    return numba.void(*others, numba.types.UniTuple(numba.int64, len(integers))), generate


class Tile(NamedTuple):
    """The inner loop of a matrix product. It multiplies a few tokens by part of a panel.

    `emit` takes a `Vectors` and these integers:
    rows, steps: the number of tokens and of steps.
    inputs, stride: the first token's inputs, and the bytes to the next token's.
    weights, sums: the panel's part, and the [rows, WIDE] floats that the products are added to.
    ahead, pace: where to prefetch weights from, and the bytes by which each step moves on.
    """

    emit: Callable[..., None]
    rows: int  # The most tokens.
    input_bytes: int  # What one step reads of a token.
    weight_bytes: int  # What one step reads of the panel.


class Vectors:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Value, count: Value | int, stride: Value | int = 1) -> Value:
        """Return the byte pointer `address + count * stride`."""
        b = self.builder
        count, stride = (INDEX(n) if isinstance(n, int) else n for n in (count, stride))
        start = b.inttoptr(address, BYTE.as_pointer()) if address.type == INDEX else address
        return b.gep(start, [b.mul(count, stride)])

    def load(self, place: Value, kind: Any = FLOATS) -> Value:
        return self.builder.load(self.builder.bitcast(place, kind.as_pointer()), align=1)

    def load_first(self, place: Value, count: Value) -> Value:
        """Load `count` floats, and fill the other lanes with zeros."""
        b = self.builder
        wanted = b.icmp_signed("<", INTS(list(range(LANES))), self.repeat(b.trunc(count, INT)))
        arguments = [b.bitcast(place, FLOATS.as_pointer()), INT(4), wanted, FLOATS(None)]
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", FLOATS, arguments)

    def store(self, value: Value, place: Value) -> None:
        self.builder.store(value, self.builder.bitcast(place, value.type.as_pointer()), align=1)

    def repeat(self, number: Value) -> Value:
        first = self.builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INT(0))
        return self.pick(first, first, [0] * LANES)

    def repeat_bits(self, bits: Value) -> Value:
        """A loop's arguments are integers, so a float goes as its bits."""
        return self.repeat(self.builder.bitcast(self.builder.trunc(bits, INT), FLOAT))

    def pick(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Select lanes of two vectors that are laid end to end."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT, len(lanes))([*lanes]))

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose LANES vectors. Each stage swaps one bit of the row's and the lane's numbers."""
        rows, lanes = list(rows), range(LANES)
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            low = [LANES + lane - bit if lane & bit else lane for lane in lanes]
            for row in (row for row in lanes if not row & bit):
                pair = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = (
                    self.pick(*pair, [n + k for n in low]) for k in (0, bit)
                )
        return rows

    def bfloat16_pairs(self, place: Value) -> list[Value]:
        """Widen WIDE numbers, of which number n is stored beside number n + LANES."""
        b, pairs = self.builder, self.load(place, INTS)
        halves = b.shl(pairs, INTS([16] * LANES)), b.and_(pairs, INTS([-(2**16)] * LANES))
        return [b.bitcast(half, FLOATS) for half in halves]

    def variable(self, first: Value) -> Value:
        return cgutils.alloca_once_value(self.builder, first)

    def add_product(self, total: Value, left: Value, right: Value) -> None:
        """Add to a variable. The CPU rounds once if it has the instruction for that."""
        self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)

    def exp(self, x: Value) -> Value:
        """Return exp(x) for x <= 0, as 2**whole * exp(rest)."""
        b, rounder = self.builder, constant(1.5 * 2**23 + 127)  # Its last bits become an exponent.
        shifted = self.multiply_add(x, constant(1 / math.log(2)), rounder)
        whole, rest, series = b.fsub(shifted, rounder), x, constant(1 / math.factorial(7))
        for part in (0.693359375, math.log(2) - 0.693359375):  # The first product is exact.
            rest = self.multiply_add(whole, constant(-part), rest)
        for power in reversed(range(7)):
            series = self.multiply_add(series, rest, constant(1 / math.factorial(power)))
        scale = b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS([23] * LANES)), FLOATS)
        return b.select(b.fcmp_ordered("<", x, constant(-87)), constant(0), b.fmul(series, scale))

    def prefetch(self, place: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), [place, INT(0), _INTO_L2, INT(1)])

    def pinned(self, value: Value) -> Value:
        """Return an x86 vector as it is. LLVM cannot move arithmetic across this point."""
        kind = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(kind, "", "=x,0", [value], side_effect=True)

    def call(self, name: str, result: Any, arguments: Sequence[Value]) -> Value:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def loop(self, count: Value) -> Iterator[Value]:
        """The body of a `for` over this is emitted once, and runs `count` times."""
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def parts(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over `count` floats. Yield each vector's offset, and how many floats are left."""
        b, lanes = self.builder, INDEX(LANES)
        for part in self.loop(b.udiv(b.add(count, INDEX(LANES - 1)), lanes)):
            yield b.mul(part, INDEX(4 * LANES)), b.sub(count, b.mul(part, lanes))

    def cases(self, value: Value, most: int) -> Iterator[int]:
        """The body of a `for` over this is emitted for each number that `value` may be."""
        done = self.builder.append_basic_block()
        switch = self.builder.switch(value, done)
        for number in range(1, most + 1):
            switch.add_case(INDEX(number), case := self.builder.append_basic_block())
            self.builder.position_at_end(case)
            yield number
            self.builder.branch(done)
        self.builder.position_at_end(done)

    def tile_of_sums(
        self,
        rows: Value,
        most: int,
        sums: Value,
        stride: Value | int = 4 * WIDE,
        *,
        starts_at_zero: bool = False,
    ) -> Iterator[list[list[Value]]]:
        """Hold `rows` rows of WIDE sums in registers during the body of a `for` over this."""
        for height in self.cases(rows, most):
            places = [
                [self.at(self.at(sums, row, stride), n, 4 * LANES) for n in (0, 1)]
                for row in range(height)
            ]
            totals = [
                [
                    self.variable(FLOATS(None) if starts_at_zero else self.load(place))
                    for place in row
                ]
                for row in places
            ]
            yield totals
            for row, held in zip(places, totals, strict=True):
                for place, total in zip(row, held, strict=True):
                    self.store(self.builder.load(total), place)

    def multiply_add(self, *operands: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, operands)
