"""Turn the part of a trace between two of its tensors into a program.

A trace is a list of *records*, each of which is a small `Operation` or a `Call` of compiled
kernels. Only the records that the result depends on are kept. A *memory* is the storage of a traced
tensor. Each memory gets a buffer of the program, and the buffer is reused once nothing reads that
memory any more. A `Call` adds its own steps to the program. The operations between two calls become
one table of instructions, which runs as one step.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from eagle.backends.cpu.kernels.compiler import FLOAT_BYTES
from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.kernels.tokenwise import (
    NO_BUFFER,
    OPERANDS,
    OPERATIONS,
    Instruction,
    interpret,
)
from eagle.backends.cpu.tracing.trace import Call, Memory, Operand, Operation, Record
from eagle.errors import Unsupported, require


def lower(records: Sequence[Record], source: Memory, result: Memory) -> Program:
    """Return the program that computes the memory `result` from the memory `source`."""
    needed = _needed_records(records, source, result)
    last_uses = {}
    for index, record in enumerate(needed):
        for memory in _memories_in(record):
            last_uses[memory] = index

    builder = _ProgramBuilder(source, result)
    for index, record in enumerate(needed):
        builder.add(record)
        for memory in _memories_in(record) - {source, result}:
            if last_uses[memory] == index:
                builder.release(memory)
    return builder.finish()


def _needed_records(records: Sequence[Record], source: Memory, result: Memory) -> list[Record]:
    """Return the records that are needed to compute `result` from `source`, in their order."""
    needed_memories = {result}
    available_memories = {source}
    needed = []
    for record in reversed(records):
        written = record.result.memory
        if written in needed_memories and written is not source:
            needed.append(record)
            available_memories.add(written)
            needed_memories |= _memories_in(record)

    # `source` may lie in the middle of a forward pass, as when a program maps the last hidden state
    # to the logits. Such a program has no access to anything else that the pass computed earlier.
    is_complete = needed_memories <= available_memories
    require(is_complete, "its logits depend on more than its last state", Unsupported)
    return needed[::-1]


def _memories_in(record: Record) -> set[Memory]:
    """Return the memories that a record writes or reads."""
    return {operand.memory for operand in (record.result, *record.inputs) if operand.memory}


class _ProgramBuilder:
    """Appends records to a program in their order, and assigns a buffer to each memory."""

    def __init__(self, source: Memory, result: Memory) -> None:
        self._program = Program(source.size, result.size)
        self._buffers: dict[Memory | None, Buffer] = {
            source: self._program.input,
            result: self._program.output,
        }
        self._free_buffers_by_width: dict[int, list[Buffer]] = defaultdict(list)
        self._pending_instructions: list[list[int]] = []

    def add(self, record: Record) -> None:
        written = record.result.memory
        assert written
        if written not in self._buffers:
            self._buffers[written] = self._unused_buffer(written.size)

        if isinstance(record, Call):
            self._flush_instructions()
            source = self._buffers[record.inputs[0].memory]
            # `add_steps` holds the weights that its steps read, so it must be kept alive.
            self._program.keep_alive.append(record.add_steps)
            record.add_steps(self._program, source, self._buffers[written])
        else:
            self._pending_instructions.append(self._instruction_row(record))

    def release(self, memory: Memory) -> None:
        """Let later records write to the buffer of a memory that nothing will read again."""
        self._free_buffers_by_width[memory.size].append(self._buffers[memory])

    def finish(self) -> Program:
        self._flush_instructions()
        return self._program

    def _unused_buffer(self, width: int) -> Buffer:
        free_buffers = self._free_buffers_by_width[width]
        if free_buffers:
            return free_buffers.pop()
        return self._program.buffer(f"traced {len(self._buffers)}", width)

    def _flush_instructions(self) -> None:
        """Add one step that runs all the instructions that have collected since the last `Call`."""
        if not self._pending_instructions:
            return
        table = torch.tensor(self._pending_instructions, device="cpu")
        self._program.keep_alive.append(table)
        self._program.add(interpret(), table.data_ptr(), len(table))
        self._pending_instructions = []

    def _instruction_row(self, operation: Operation) -> list[int]:
        """Return an operation as one row of the instructions that `interpret` runs."""
        operands = [operation.result, *operation.inputs]
        while len(operands) < OPERANDS:
            operands.append(operation.result)  # An unused operand still needs a valid address.

        # A span is a stretch of elements that the kernel walks in one loop. A sum or a top-k gives
        # one result for each span, so its spans must be exactly the last axis.
        reduces_last_axis = operation.name in ("sum", "top")
        spans = _split_into_spans(operands, merges_axes=not reduces_last_axis)
        constants = [operand.view for operand in operation.inputs if not operand.memory]
        self._program.keep_alive += [spans.starts, *constants]

        # The `entry_` fields give the size and the stride of the axis that a gather or a scatter
        # indexes. For top-k, they describe the k indices in the result.
        instruction = Instruction(
            opcode=OPERATIONS.index(operation.name),
            span_count=len(spans.starts),
            span_length=spans.length,
            span_starts=spans.starts.ctypes.data,
            entry_count=operation.entry_count,
            entry_stride=operation.entry_stride * FLOAT_BYTES,
        )
        buffer_numbers = [
            self._buffers[operand.memory].number if operand.memory else NO_BUFFER
            for operand in operands
        ]
        return [*instruction, *buffer_numbers, *spans.strides.tolist()]


class _Spans(NamedTuple):
    """An operation's elements, cut into stretches along which each operand has one stride."""

    length: int
    strides: Any
    """Each operand's stride along a span, in bytes: [OPERANDS]."""
    starts: Any
    """The byte at which each span starts in each operand: [spans, OPERANDS]."""


def _split_into_spans(operands: Sequence[Operand], *, merges_axes: bool) -> _Spans:
    """Cut operands of one shape into spans, which are stretches with a constant stride.

    A span starts as the last axis. With `merges_axes`, it also takes in earlier axes for as long as
    every operand keeps a constant stride, because a few long spans run faster than many short ones.
    """
    outer_shape = list(operands[0].view.shape)
    outer_strides = np.array([_strides_in_bytes(operand) for operand in operands])
    length = 1
    span_strides = np.zeros(OPERANDS, np.int64)

    while outer_shape:
        axis_strides = outer_strides[:, -1]
        continues_the_span = (axis_strides == span_strides * length).all()
        if length == 1:  # A span of one element has no stride yet, so any axis can extend it.
            span_strides = axis_strides
        elif outer_shape[-1] != 1 and not continues_the_span:
            break
        length *= outer_shape.pop()
        outer_strides = outer_strides[:, :-1]
        if not merges_axes:
            break

    # The axes in `outer_shape` were not merged into the span. Each combination of their indices
    # starts a separate span.
    indices = np.indices(outer_shape).reshape(len(outer_shape), math.prod(outer_shape))
    offsets = (outer_strides @ indices).T
    first_bytes = [_first_byte(operand) for operand in operands]
    starts = np.ascontiguousarray(offsets + first_bytes, np.int64)
    return _Spans(length, span_strides, starts)


def _strides_in_bytes(operand: Operand) -> list[int]:
    # Buffers and constants hold float32, even if the traced tensor held integers or truth values.
    return [stride * FLOAT_BYTES for stride in operand.view.stride()]


def _first_byte(operand: Operand) -> int:
    """Return where an operand's first element is.

    For an operand in a buffer, that is an offset into each token's row. For a constant, it is an
    address.
    """
    if operand.memory:
        return FLOAT_BYTES * int(operand.view.storage_offset())
    return operand.view.data_ptr()
