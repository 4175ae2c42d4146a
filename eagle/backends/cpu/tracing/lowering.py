"""Turn the part of a trace between two of its tensors into a program."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.kernels.tokenwise import (
    CODES,
    CONSTANT,
    OPERANDS,
    TABLE_TYPES,
    Instruction,
    interpret,
)
from eagle.backends.cpu.tracing.trace import Call, Memory, Operand, Operation
from eagle.errors import Unsupported, require


def lower(records: Sequence[Operation | Call], source: Memory, result: Memory) -> Program:
    program, needed = Program(source.size, result.size), _needed(records, source, result)
    last_uses = {each.memory: n for n, record in enumerate(needed) for each in record.operands}
    buffers: dict[Memory, Buffer] = {source: program.input, result: program.output}
    free, waiting = defaultdict[int, list[Buffer]](list), list[list[int]]()

    def add_waiting() -> None:
        """The small operations between two calls run as one step."""
        if waiting:
            program.owned.append(table := torch.tensor(waiting, device="cpu"))
            program.add(interpret(), table.data_ptr(), len(table))
            waiting.clear()

    for number, record in enumerate(needed):
        written = record.operands[0].memory
        assert written
        if written not in buffers:
            spare = free[written.size]
            buffers[written] = spare.pop() if spare else program.buffer(str(number), written.size)
        if isinstance(record, Call):
            add_waiting()
            target, given = (buffers[each.memory] for each in record.operands if each.memory)
            program.owned.append(record.add_to)
            record.add_to(program, given, target)
        else:
            waiting.append(_instruction(record, buffers, program.owned))
        for memory in {each.memory for each in record.operands} - {source, result}:
            if memory and last_uses[memory] == number:
                free[memory.size].append(buffers[memory])
    add_waiting()
    return program


def _needed(
    records: Sequence[Operation | Call], source: Memory, result: Memory
) -> list[Operation | Call]:
    wanted, written, needed = {result}, {source}, []
    for record in reversed(records):
        memory = record.operands[0].memory
        if memory in wanted and memory is not source:
            needed.append(record)
            written.add(memory)
            wanted.update(each.memory for each in record.operands if each.memory)
    require(wanted <= written, "its logits depend on more than its last state", Unsupported)
    return needed[::-1]


def _instruction(
    operation: Operation, buffers: Mapping[Memory, Buffer], owned: list[object]
) -> list[int]:
    code, (result, *inputs), limit, step = operation
    operands = [result, *inputs, *[result] * (OPERANDS - 1 - len(inputs))]
    shape, strides = list(result.view.shape), np.array([_strides(each) for each in operands])
    length, inner = 1, np.zeros(OPERANDS, np.int64)
    # A run takes as many of the last axes as one stride can cover in every operand.
    while shape and (length == 1 or shape[-1] == 1 or (strides[:, -1] == inner * length).all()):
        inner = strides[:, -1] if length == 1 else inner
        length, strides = length * shape.pop(), strides[:, :-1]
        if code in ("sum", "top"):
            break
    places = np.indices(shape).reshape(len(shape), int(np.prod(shape)))
    starts = np.ascontiguousarray((strides @ places).T + [_start(each) for each in operands], "i8")
    owned += [starts, *(each.view for each in inputs if not each.memory)]
    table, is_narrow = inputs[0].view, code == "gather" and not inputs[0].memory
    table_type = TABLE_TYPES.index(str(table.dtype).removeprefix("torch.")) if is_narrow else 0
    step *= table.itemsize if is_narrow else 4
    address = starts.ctypes.data
    return [
        *Instruction(CODES.index(code), len(starts), length, address, limit, step, table_type),
        *(buffers[each.memory].number if each.memory else CONSTANT for each in operands),
        *inner.tolist(),
    ]


def _strides(operand: Operand) -> list[int]:
    return [
        each * (4 if operand.memory else operand.view.itemsize) for each in operand.view.stride()
    ]


def _start(operand: Operand) -> int:
    return 4 * int(operand.view.storage_offset()) if operand.memory else operand.view.data_ptr()
