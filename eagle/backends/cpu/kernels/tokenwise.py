"""Run a list of small tensor operations on each token by itself.

All numbers are float32, including indices and truth values. An operation covers its tensors in
runs, along which each operand has one stride. No token's result depends on any other token.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np

from eagle.backends.cpu.kernels.compiler import LANES, floats, helper, pointer
from eagle.backends.cpu.kernels.program import address_of, lazy_step, share_of, token_count, unpack
from eagle.backends.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    INDEX,
    INT,
    Value,
    Vectors,
    constant,
    vector_loop,
)

OPERANDS = 4  # The result comes first.
CONSTANT = -1  # An operand with this buffer has its own addresses.
# A table of float16 or bfloat16 is widened as it is read.
TABLE_TYPES = ("float32", "bfloat16", "float16")


class Instruction(NamedTuple):
    code: int  # Its place in CODES.
    runs: int
    length: int
    starts: int  # The address of each run's first byte in each operand: [runs, OPERANDS].
    limit: int  # The number of entries that an index may name, or of those that `top` takes.
    step: int  # The bytes from one such entry to the next.
    table_type: int
    # Each operand's buffer follows, and then each operand's stride in bytes.


_WIDTH = len(Instruction._fields) + 2 * OPERANDS


def _compared(relation: str, v: Vectors, x: Value, y: Value) -> Value:
    return v.builder.select(v.builder.fcmp_ordered(relation, x, y), constant(1), constant(0))


def _where(v: Vectors, condition: Value, x: Value, y: Value) -> Value:
    return v.builder.select(v.builder.fcmp_ordered("==", condition, constant(0)), y, x)


def _sigmoid(v: Vectors, x: Value) -> Value:
    b, is_positive = v.builder, v.builder.fcmp_ordered(">", x, constant(0))
    small = v.exp(b.select(is_positive, b.fneg(x), x))
    return b.fdiv(b.select(is_positive, constant(1), small), b.fadd(constant(1), small))


def _from_libm(name: str, v: Vectors, x: Value) -> Value:
    for lane in map(INT, range(LANES)):
        result = v.call(name, FLOAT, [v.builder.extract_element(x, lane)])
        x = v.builder.insert_element(x, result, lane)
    return x


# Each has its number of inputs, and a function that emits it.
ELEMENTWISE: dict[str, tuple[int, Callable[..., Value]]] = {
    "copy": (1, lambda v, x: x),
    "add": (2, lambda v, x, y: v.builder.fadd(x, y)),
    "sub": (2, lambda v, x, y: v.builder.fsub(x, y)),
    "mul": (2, lambda v, x, y: v.builder.fmul(x, y)),
    "div": (2, lambda v, x, y: v.builder.fdiv(x, y)),
    "eq": (2, partial(_compared, "==")),
    "lt": (2, partial(_compared, "<")),
    "where": (3, _where),
    "sqrt": (1, lambda v, x: v.call(f"llvm.sqrt.v{LANES}f32", FLOATS, [x])),
    "sigmoid": (1, _sigmoid),
    **{n: (1, partial(_from_libm, f"{n}f")) for n in ("exp", "log1p", "cos", "sin", "erf")},
}
CODES = (*ELEMENTWISE, "sum", "top", "gather", "scatter")
_SUM, _TOP, _GATHER = (CODES.index(name) for name in ("sum", "top", "gather"))


@lazy_step
def interpret(run: int, arguments: int, share: int) -> None:
    address, count = unpack(arguments, 2)
    for token in share_of(run, share, token_count(run)):
        for number in range(count):
            own = address + 8 * _WIDTH * number
            code, runs, length, listed, limit, step, table_type = unpack(own, 7)
            buffers, strides = unpack(own + 56, OPERANDS), unpack(own + 88, OPERANDS)
            starts = numba.carray(pointer(listed, np.int64), (runs, OPERANDS))
            out_row, x_row = _row(run, buffers[0], token), _row(run, buffers[1], token)
            y_row, z_row = _row(run, buffers[2], token), _row(run, buffers[3], token)
            for n in range(runs):
                out, x = out_row + starts[n, 0], x_row + starts[n, 1]
                y, z = y_row + starts[n, 2], z_row + starts[n, 3]
                if code < _SUM:
                    _elementwise((code, length, out, x, y, z, *strides))
                elif code == _SUM:
                    _sum((length, out, x, strides[1]))
                elif code == _TOP:
                    _top(length, out, step, limit, x, strides[1])
                else:
                    for i in range(length):
                        index = min(max(np.int64(_number(y + i * strides[2], 0)), 0), limit - 1)
                        source, target = x + i * strides[1], out + i * strides[0]
                        if code == _GATHER:
                            floats(target, 1)[0] = _number(source + index * step, table_type)
                        else:
                            floats(target + index * step, 1)[0] = _number(source, 0)


@helper
def _row(run: int, buffer: int, token: int) -> int:
    return 0 if buffer == CONSTANT else address_of(run, buffer, token)


@helper
def _number(address: int, table_type: int) -> np.float32:
    if table_type == 0:
        return pointer(address, np.float32)[0]
    bits = np.uint32(pointer(address, np.uint16)[0])
    if table_type == 1:
        return np.uint32(bits << 16).view(np.float32)
    moved = np.uint32((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13)
    return moved.view(np.float32) * np.float32(2.0**112)  # This corrects the exponent's bias.


@helper
def _top(length: int, out: int, step: int, count: int, values: int, stride: int) -> None:
    """Write the places of the `count` largest values. Of equal ones, the earlier comes first."""
    bound, bound_place = np.float32(np.inf), -1
    for rank in range(count):
        best, best_place = np.float32(0), -1
        for place in range(length):
            value = _number(values + place * stride, 0)
            is_left = value < bound or (value == bound and place > bound_place)
            if is_left and (best_place < 0 or value > best):
                best, best_place = value, place
        floats(out + rank * step, 1)[0] = max(best_place, 0)
        bound, bound_place = best, best_place


@vector_loop
def _elementwise(v: Vectors, code: Value, length: Value, *operands: Value) -> None:
    out, *inputs = zip(operands[:OPERANDS], operands[OPERANDS:], strict=True)
    for case in v.cases(v.builder.add(code, INDEX(1)), len(ELEMENTWISE)):
        count, emit = ELEMENTWISE[CODES[case - 1]]
        for _, rest in v.parts(length):
            first = v.builder.sub(length, rest)
            values = (_load(v, v.at(at, first, gap), gap, rest) for at, gap in inputs[:count])
            _store(v, emit(v, *values), v.at(out[0], first, out[1]), out[1], rest)


@vector_loop
def _sum(v: Vectors, length: Value, out: Value, values: Value, stride: Value) -> None:
    b, total = v.builder, v.variable(FLOATS(None))
    for _, rest in v.parts(length):
        part = _load(v, v.at(values, b.sub(length, rest), stride), stride, rest, repeats=False)
        b.store(b.fadd(b.load(total), part), total)
    lanes = [FLOAT(0), b.load(total)]
    v.store(v.call(f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, lanes), v.at(out, 0))


def _load(v: Vectors, place: Value, stride: Value, rest: Value, *, repeats: bool = True) -> Value:
    """The lanes after the first `rest` hold zeros, unless it `repeats` a number with no stride."""
    b, result = v.builder, v.variable(FLOATS(None))
    with b.if_else(_is_whole(v, stride, rest), likely=True) as (whole, other):
        with whole:
            b.store(v.load(place), result)
        with other, b.if_else(b.icmp_signed("==", stride, INDEX(0 if repeats else -1))) as branches:
            with branches[0]:
                b.store(v.repeat(v.load(place, FLOAT)), result)
            with branches[1]:
                lanes = v.variable(FLOATS(None))
                for lane in v.loop(_lanes(v, rest)):
                    number = v.load(v.at(place, lane, stride), FLOAT)
                    b.store(b.insert_element(b.load(lanes), number, lane), lanes)
                b.store(b.load(lanes), result)
    return b.load(result)


def _store(v: Vectors, value: Value, place: Value, stride: Value, rest: Value) -> None:
    with v.builder.if_else(_is_whole(v, stride, rest), likely=True) as (whole, other):
        with whole:
            v.store(value, place)
        with other:
            for lane in v.loop(_lanes(v, rest)):
                v.store(v.builder.extract_element(value, lane), v.at(place, lane, stride))


def _is_whole(v: Vectors, stride: Value, rest: Value) -> Value:
    b = v.builder
    return b.and_(b.icmp_signed("==", stride, INDEX(4)), b.icmp_signed(">=", rest, INDEX(LANES)))


def _lanes(v: Vectors, rest: Value) -> Value:
    return v.builder.select(v.builder.icmp_signed("<", rest, INDEX(LANES)), rest, INDEX(LANES))
