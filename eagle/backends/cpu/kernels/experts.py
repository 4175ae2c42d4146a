"""Multiply each token by the experts that it chose. Each chosen expert is read once."""

from functools import cache
from typing import Any

import numpy as np
import torch

from eagle.backends.cpu.kernels.compiler import copy_floats, floats, helper, rounded_up, start_of
from eagle.backends.cpu.kernels.matmul import BLOCK, TILES, PackedMatrix, Product, multiply_panel
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    address_of,
    share_of,
    step,
    token_count,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import WIDE


class ExpertProduct(Product):
    """A token's input is its vectors, and then the numbers of its `chosen` experts.

    It has one vector for all of them, or one for each. `matrix` has the experts' rows one after
    another. An expert's rows are a multiple of WIDE, and its columns are whole groups.
    """

    def __init__(self, matrix: PackedMatrix, experts: int, chosen: int, vectors: int) -> None:
        rows = matrix.outputs // experts
        super().__init__(vectors * matrix.inputs + chosen, chosen * rows)
        self._matrix, self._sizes = matrix, (experts, rows, chosen, vectors)
        self.distinct = torch.zeros((), device="cpu")  # The experts that its last run read.

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        matrix, width = self._matrix, self._sizes[3] * self._matrix.inputs
        buffers = matrix.prepare(program, source, width), source, target
        addresses = (each.data_ptr() for each in (matrix.panels, matrix.bias, self.distinct))
        step = _choosing_step(matrix.tile)
        program.add(step, *buffers, *addresses, width, matrix.steps, *self._sizes)


@cache
def _choosing_step(name: str) -> Any:
    sizes = TILES[name][1:]

    def multiply(run: int, arguments: int, share: int) -> None:
        (
            source,
            choices,
            target,
            weights,
            bias,
            distinct,
            width,
            steps,
            experts,
            rows,
            chosen,
            vectors,
        ) = unpack(arguments, 12)
        ends, pairs = _by_expert(run, choices, width, chosen, experts)
        numbers = steps * sizes[1] // 4  # In one vector.
        stride = (-(-numbers // 16) | 1) * 64
        held = np.empty((BLOCK + 1) * WIDE + min(BLOCK, len(pairs)) * stride // 4, np.float32)
        sums, used = rounded_up(start_of(held), 64), 0
        inputs = sums + 4 * BLOCK * WIDE
        for expert in range(experts):
            used += ends[expert + 1] > ends[expert]
            for first in range(ends[expert], ends[expert + 1], BLOCK):
                count = min(BLOCK, ends[expert + 1] - first)
                for n in range(count):
                    token, rank = divmod(pairs[first + n], chosen)
                    vector = address_of(run, source, token) + 4 * numbers * (rank % vectors)
                    copy_floats(vector, inputs + n * stride, numbers)
                for panel in share_of(run, share, rows // WIDE):
                    row = expert * rows + panel * WIDE
                    own, added = weights + row // WIDE * steps * sizes[2], bias + 4 * row
                    multiply_panel(name, sizes, count, inputs, stride, own, added, steps, sums)
                    for n in range(count):
                        token, rank = divmod(pairs[first + n], chosen)
                        place = address_of(run, target, token) + 4 * (rank * rows + panel * WIDE)
                        copy_floats(sums + 4 * WIDE * n, place, WIDE)
        floats(distinct, 1)[0] = used
        held[0] = 0  # This keeps the array alive until now.

    return step(multiply, name)


@helper
def _by_expert(
    run: int, choices: int, start: int, chosen: int, experts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the pairs of a token and a rank. Expert e has those from `ends[e]` to `ends[e + 1]`."""
    count = token_count(run) * chosen
    ends, numbers = np.zeros(experts + 2, np.int64), np.empty((2, count), np.int64)
    for pair in range(count):
        named = floats(address_of(run, choices, pair // chosen) + 4 * start, chosen)[pair % chosen]
        numbers[0, pair] = min(max(int(named), 0), experts - 1)
        ends[numbers[0, pair] + 2] += 1
    for expert in range(experts):
        ends[expert + 2] += ends[expert + 1]
    for pair in range(count):
        numbers[1, ends[numbers[0, pair] + 1]] = pair
        ends[numbers[0, pair] + 1] += 1
    return ends, numbers[1]
