"""Interpret a list of small tensor operations, for each token by itself.

The work between a model's matrix products and its attention, such as norms, activations and
rotations, differs between model families. Compiling it for each model would take long. So
`eagle.backends.cpu.tracing` turns it into a table of `Instruction`s, and one compiled function,
`interpret`, runs any such table.

All numbers are float32, including indices and truth values. An instruction's *operands* are its
result and its inputs. Their elements are divided into *spans*. Along a span, each operand has a
fixed stride, so that a simple loop can walk it. An operand is either a constant or lies in a
*buffer*, which has one row for each token. No token's result depends on any other token.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np

from eagle.backends.cpu.kernels.compiler import (
    FLOAT_BYTES,
    INT64_BYTES,
    LANES,
    floats,
    helper,
    pointer,
)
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

OPERANDS = 4  # Every instruction has a result and three inputs, of which some may be unused.
# A constant operand has this buffer number. The start of each of its spans is given as an address,
# not as an offset into a buffer's row.
NO_BUFFER = -1


class Instruction(NamedTuple):
    """The first integers in a row of the table that `interpret` runs.

    The row goes on with each operand's buffer number, and then with each operand's stride along a
    span, in bytes. The result is always the first operand.
    """

    opcode: int
    """The operation's index in `OPERATIONS`."""
    span_count: int
    span_length: int
    span_starts: int
    """The address of an array [spans, OPERANDS] of the byte offsets at which the spans start."""
    entry_count: int
    """For gather and scatter, the size of the indexed axis. For top-k, the number k."""
    entry_stride: int
    """The stride in bytes of the indexed axis, or for top-k of the k indices in the result."""


# In memory, an instruction is a row of 64-bit integers: the fields of `Instruction`, then each
# operand's buffer number, and then each operand's stride. The offsets below count bytes.
_FIELD_COUNT = len(Instruction._fields)
_BUFFERS_OFFSET = _FIELD_COUNT * INT64_BYTES
_STRIDES_OFFSET = _BUFFERS_OFFSET + OPERANDS * INT64_BYTES
_INSTRUCTION_BYTES = _STRIDES_OFFSET + OPERANDS * INT64_BYTES


def _compare(relation: str, vectors: Vectors, x: Value, y: Value) -> Value:
    """Return 1.0 in the lanes where `relation` holds, and 0.0 in the others."""
    holds = vectors.builder.fcmp_ordered(relation, x, y)
    return vectors.builder.select(holds, constant(1), constant(0))


def _where(vectors: Vectors, condition: Value, if_true: Value, if_false: Value) -> Value:
    is_false = vectors.builder.fcmp_ordered("==", condition, constant(0))
    return vectors.builder.select(is_false, if_false, if_true)


def _sigmoid(vectors: Vectors, x: Value) -> Value:
    """Return sigmoid(x), in a form that cannot overflow.

    With e = exp(-|x|), the result is 1 / (1 + e) for x > 0, and e / (1 + e) otherwise.
    """
    builder = vectors.builder
    is_positive = builder.fcmp_ordered(">", x, constant(0))
    e = vectors.exp(builder.select(is_positive, builder.fneg(x), x))
    numerator = builder.select(is_positive, constant(1), e)
    return builder.fdiv(numerator, builder.fadd(constant(1), e))


def _call_libm(function_name: str, vectors: Vectors, x: Value) -> Value:
    """Apply a function of C's math library to each lane in turn."""
    for lane in range(LANES):
        number = vectors.builder.extract_element(x, INT(lane))
        result = vectors.call(function_name, FLOAT, [number])
        x = vectors.builder.insert_element(x, result, INT(lane))
    return x


class Elementwise(NamedTuple):
    """An operation whose result in each lane depends only on its inputs in that lane."""

    input_count: int
    emit: Callable[..., Value]
    """Takes a `Vectors` and a vector for each input, and returns the vector of results."""


# The keys are ATen's names for these operations.
ELEMENTWISE = {
    "copy": Elementwise(input_count=1, emit=lambda vectors, x: x),
    "add": Elementwise(input_count=2, emit=lambda vectors, x, y: vectors.builder.fadd(x, y)),
    "sub": Elementwise(input_count=2, emit=lambda vectors, x, y: vectors.builder.fsub(x, y)),
    "mul": Elementwise(input_count=2, emit=lambda vectors, x, y: vectors.builder.fmul(x, y)),
    "div": Elementwise(input_count=2, emit=lambda vectors, x, y: vectors.builder.fdiv(x, y)),
    "eq": Elementwise(input_count=2, emit=partial(_compare, "==")),
    "lt": Elementwise(input_count=2, emit=partial(_compare, "<")),
    "where": Elementwise(input_count=3, emit=_where),
    "sqrt": Elementwise(
        input_count=1, emit=lambda vectors, x: vectors.call(f"llvm.sqrt.v{LANES}f32", FLOATS, [x])
    ),
    "sigmoid": Elementwise(input_count=1, emit=_sigmoid),
    "exp": Elementwise(input_count=1, emit=partial(_call_libm, "expf")),
    "log1p": Elementwise(input_count=1, emit=partial(_call_libm, "log1pf")),
    "cos": Elementwise(input_count=1, emit=partial(_call_libm, "cosf")),
    "sin": Elementwise(input_count=1, emit=partial(_call_libm, "sinf")),
    "erf": Elementwise(input_count=1, emit=partial(_call_libm, "erff")),
}
# In the last four operations, x is the first input and y is the second:
#   sum      writes the sum of a span of x.
#   top      writes the indices of the k largest numbers in a span of x.
#   gather   sets each element of the result to the entry of x that y names.
#   scatter  writes each element of x to the entry of the result that y names.
OPERATIONS = (*ELEMENTWISE, "sum", "top", "gather", "scatter")
_ELEMENTWISE_COUNT = len(ELEMENTWISE)
_SUM = OPERATIONS.index("sum")
_TOP = OPERATIONS.index("top")
_GATHER = OPERATIONS.index("gather")


@lazy_step
def interpret(run: int, arguments: int, share: int) -> None:
    """Run a list of instructions on each token in this thread's `share` of the tokens.

    `run` is the address of the program's description of this run, which locates the buffers.
    `arguments` points to two integers: the instructions' address, and their number.
    """
    instructions, instruction_count = unpack(arguments, 2)
    for token in share_of(run, share, token_count(run)):
        for index in range(instruction_count):
            instruction = instructions + _INSTRUCTION_BYTES * index
            opcode, span_count, length, span_starts, entry_count, entry_stride = unpack(
                instruction, _FIELD_COUNT
            )
            buffers = unpack(instruction + _BUFFERS_OFFSET, OPERANDS)
            out_stride, x_stride, y_stride, z_stride = unpack(
                instruction + _STRIDES_OFFSET, OPERANDS
            )
            starts = numba.carray(pointer(span_starts, np.int64), (span_count, OPERANDS))
            out_row = _row_address(run, buffers[0], token)
            x_row = _row_address(run, buffers[1], token)
            y_row = _row_address(run, buffers[2], token)
            z_row = _row_address(run, buffers[3], token)

            for span in range(span_count):
                out = out_row + starts[span, 0]
                x = x_row + starts[span, 1]
                y = y_row + starts[span, 2]
                z = z_row + starts[span, 3]
                if opcode < _ELEMENTWISE_COUNT:
                    _elementwise(
                        (opcode, length, out, x, y, z, out_stride, x_stride, y_stride, z_stride)
                    )
                elif opcode == _SUM:
                    _sum((length, out, x, x_stride))
                elif opcode == _TOP:
                    # `entry_count` indices are written from `out` on, `entry_stride` bytes apart.
                    _top_indices(length, out, entry_stride, entry_count, x, x_stride)
                else:
                    # This is a gather or a scatter. y holds indices into an axis of `entry_count`
                    # entries, which lie `entry_stride` bytes apart. A gather reads the indexed
                    # entry of x. A scatter writes x to the indexed entry of the result.
                    for i in range(length):
                        entry = np.int64(floats(y + i * y_stride, 1)[0])
                        entry = min(max(entry, 0), entry_count - 1)
                        source = x + i * x_stride
                        target = out + i * out_stride
                        if opcode == _GATHER:
                            source += entry * entry_stride
                        else:
                            target += entry * entry_stride
                        floats(target, 1)[0] = floats(source, 1)[0]


@helper
def _row_address(run: int, buffer: int, token: int) -> int:
    """Return the address of a token's row in `buffer`. For a constant operand, return 0.

    `run` is the address of the table that locates the buffers in this run of the program.
    """
    return 0 if buffer == NO_BUFFER else address_of(run, buffer, token)


@helper
def _top_indices(
    length: int, out_address: int, out_stride: int, k: int, values_address: int, stride: int
) -> None:
    """Write the indices of the `k` largest values, largest first. Ties go to the earlier index.

    The values are scanned `k` times. Each scan finds the largest value that no earlier scan chose.
    """
    previous_value = np.float32(np.inf)
    previous_index = -1
    for rank in range(k):
        best_value = np.float32(0)
        best_index = -1
        for index in range(length):
            value = floats(values_address + index * stride, 1)[0]
            is_unchosen = value < previous_value or (
                value == previous_value and index > previous_index
            )
            if is_unchosen and (best_index < 0 or value > best_value):
                best_value = value
                best_index = index

        # If only NaNs are left, the scan finds nothing. Index 0 is then written, to stay in bounds.
        floats(out_address + rank * out_stride, 1)[0] = max(best_index, 0)
        previous_value = best_value
        previous_index = best_index


@vector_loop
def _elementwise(
    vectors: Vectors,
    opcode: Value,
    length: Value,
    out: Value,
    x: Value,
    y: Value,
    z: Value,
    out_stride: Value,
    x_stride: Value,
    y_stride: Value,
    z_stride: Value,
) -> None:
    """Apply one of the `ELEMENTWISE` operations along a span.

    A separate loop is emitted for each operation, and `opcode` selects the loop that runs.
    """
    inputs = [(x, x_stride), (y, y_stride), (z, z_stride)]
    # `vectors.cases` emits a switch statement. Its cases count from 1, but opcodes count from 0.
    case_from_one = vectors.builder.add(opcode, INDEX(1))
    for case in vectors.cases(case_from_one, _ELEMENTWISE_COUNT):
        operation = ELEMENTWISE[OPERATIONS[case - 1]]
        # The loop's byte offset holds only for contiguous floats. The operands have any strides, so
        # their addresses are computed from the index of the vector's first element instead.
        for _byte_offset, remaining in vectors.loop_over_floats(length):
            index = vectors.builder.sub(length, remaining)
            values = [
                _load_strided(vectors, vectors.at(address, index, stride), stride, remaining)
                for address, stride in inputs[: operation.input_count]
            ]
            result = operation.emit(vectors, *values)
            result_pointer = vectors.at(out, index, out_stride)
            _store_strided(vectors, result, result_pointer, out_stride, remaining)


@vector_loop
def _sum(vectors: Vectors, length: Value, out: Value, values: Value, stride: Value) -> None:
    """Write the sum of a span to `out`.

    Each vector lane keeps a partial sum. At the end, the partial sums are added from the first lane
    to the last.
    """
    builder = vectors.builder
    lane_sums = vectors.variable(FLOATS(None))
    for _byte_offset, remaining in vectors.loop_over_floats(length):
        index = builder.sub(length, remaining)  # This is the index of the vector's first element.
        address = vectors.at(values, index, stride)
        addend = _load_strided(vectors, address, stride, remaining, may_broadcast=False)
        builder.store(builder.fadd(builder.load(lane_sums), addend), lane_sums)

    reduce_sum = f"llvm.vector.reduce.fadd.v{LANES}f32"
    total = vectors.call(reduce_sum, FLOAT, [FLOAT(0), builder.load(lane_sums)])
    vectors.store(total, vectors.at(out, 0))


def _load_strided(
    vectors: Vectors, address: Value, stride: Value, remaining: Value, *, may_broadcast: bool = True
) -> Value:
    """Load a vector of floats that lie `stride` bytes apart. Lanes beyond `remaining` get zeros.

    There is one exception. If `may_broadcast` is set and `stride` is 0, the one number is copied to
    every lane, even to those beyond `remaining`.
    """
    builder = vectors.builder
    result = vectors.variable(FLOATS(None))
    broadcast_stride = 0 if may_broadcast else -1  # No stride is -1, so -1 turns broadcasting off.

    is_full_and_contiguous = _is_full_and_contiguous(vectors, stride, remaining)
    with builder.if_else(is_full_and_contiguous, likely=True) as (then, otherwise):
        with then:
            builder.store(vectors.load(address), result)
        with otherwise:
            is_broadcast = builder.icmp_signed("==", stride, INDEX(broadcast_stride))
            with builder.if_else(is_broadcast) as (if_broadcast, if_scattered):
                with if_broadcast:
                    builder.store(vectors.broadcast(vectors.load(address, FLOAT)), result)
                with if_scattered:
                    builder.store(_load_lane_by_lane(vectors, address, stride, remaining), result)
    return builder.load(result)


def _load_lane_by_lane(vectors: Vectors, address: Value, stride: Value, remaining: Value) -> Value:
    builder = vectors.builder
    result = vectors.variable(FLOATS(None))
    for lane in vectors.loop(_used_lanes(vectors, remaining)):
        number = vectors.load(vectors.at(address, lane, stride), FLOAT)
        builder.store(builder.insert_element(builder.load(result), number, lane), result)
    return builder.load(result)


def _store_strided(
    vectors: Vectors, vector: Value, address: Value, stride: Value, remaining: Value
) -> None:
    """Store at most `remaining` lanes of a vector from `address` on, `stride` bytes apart."""
    is_full_and_contiguous = _is_full_and_contiguous(vectors, stride, remaining)
    with vectors.builder.if_else(is_full_and_contiguous, likely=True) as (then, otherwise):
        with then:
            vectors.store(vector, address)
        with otherwise:
            for lane in vectors.loop(_used_lanes(vectors, remaining)):
                number = vectors.builder.extract_element(vector, lane)
                vectors.store(number, vectors.at(address, lane, stride))


def _is_full_and_contiguous(vectors: Vectors, stride: Value, remaining: Value) -> Value:
    """Emit the test of whether the next floats are contiguous and fill a whole vector."""
    is_contiguous = vectors.builder.icmp_signed("==", stride, INDEX(FLOAT_BYTES))
    is_full = vectors.builder.icmp_signed(">=", remaining, INDEX(LANES))
    return vectors.builder.and_(is_contiguous, is_full)


def _used_lanes(vectors: Vectors, remaining: Value) -> Value:
    """Emit `min(remaining, LANES)`."""
    is_partial = vectors.builder.icmp_signed("<", remaining, INDEX(LANES))
    return vectors.builder.select(is_partial, remaining, INDEX(LANES))
