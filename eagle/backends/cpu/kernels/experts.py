"""Multiply each token by the experts that it chose, in a mixture-of-experts layer.

A *choice* is one token's pick of one expert, and its *rank* says which of the token's picks it is.
The choices are sorted by expert. Each expert's tokens are then gathered and multiplied together,
so the weights of a chosen expert are read once. An expert that no token chose is not read at all.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    FLOAT_BYTES,
    copy_floats,
    floats,
    helper,
    padded_row_stride,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.matmul import (
    SUMS_FLOATS,
    TILES,
    TOKENS_PER_READ,
    PackedMatrix,
    Product,
    multiply_panel,
    tile_sizes,
)
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    Switch,
    address_of,
    compile_step,
    share_of,
    token_count,
    unpack,
    weights_of,
)
from eagle.backends.cpu.kernels.vectors import PANEL_ROW_BYTES, PANEL_WIDTH


class ExpertProduct(Product):
    """The products of each token with the `experts_per_token` experts that it chose.

    A token's input holds `vectors_per_token` input vectors, followed by the indices of its experts
    as floats. `vectors_per_token` is 1 if all of the token's experts read the same vector. It
    equals `experts_per_token` if each expert reads a different one. The token's output is the
    experts' results, one after another.

    `matrix` holds all the experts' rows, one expert after another. Each expert's number of rows
    must be a multiple of PANEL_WIDTH. If the matrix is quantized, its number of columns must be a
    multiple of `integer_tile.GROUP`.
    """

    def __init__(
        self,
        matrix: PackedMatrix,
        expert_count: int,
        experts_per_token: int,
        vectors_per_token: int,
    ) -> None:
        self._matrix = matrix
        self._expert_count = expert_count
        self._experts_per_token = experts_per_token
        self._vectors_per_token = vectors_per_token
        self._expert_outputs = matrix.outputs // expert_count
        # A token's input holds one vector that all its experts read, or one vector for each of its
        # experts. The indices of those experts follow.
        super().__init__(
            inputs=vectors_per_token * matrix.inputs + experts_per_token,
            outputs=experts_per_token * self._expert_outputs,
        )
        # Each run writes here how many different experts it read.
        self.distinct = torch.zeros((), device="cpu")
        self._step = Switch()
        self._step.point_to(_expert_step(matrix.tile), matrix.panels)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        has_moved = self._matrix.refill(weight, bias)
        self._step.point_to(_expert_step(self._matrix.tile), self._matrix.panels)
        return has_moved

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Append to `program` the steps that compute the buffer `target` from `source`."""
        vectors_width = self._vectors_per_token * self._matrix.inputs
        prepared = self._matrix.prepare_inputs(program, source, vectors_width)
        self._step.add_to(
            program,
            prepared,  # The input vectors, in the form that the inner loop reads.
            source,  # The step reads only the experts' indices from here.
            target,
            self._matrix.bias.data_ptr(),
            self.distinct.data_ptr(),  # The step writes here how many experts it read.
            vectors_width,
            self._matrix.steps,  # The inner loop needs this many iterations for one vector.
            self._expert_count,
            self._expert_outputs,
            self._experts_per_token,
            self._vectors_per_token,
        )


@cache
def _expert_step(tile_name: str) -> Any:
    """Compile the step that computes an `ExpertProduct` with the inner loop `TILES[tile_name]`."""
    sizes = tile_sizes(tile_name)
    input_step_bytes = TILES[tile_name].input_step_bytes
    weight_step_bytes = TILES[tile_name].weight_step_bytes

    def multiply(run: int, arguments: int, share: int) -> None:
        (
            _switch,
            prepared,  # The buffer of the input vectors, in the form that the inner loop reads.
            source,  # The buffer that holds each token's chosen experts, after its vectors.
            target,  # The buffer of the results.
            bias,  # The address of the biases.
            experts_read_address,  # The number of experts that were read is written here.
            vectors_width,  # The number of floats in all of a token's vectors in `source`.
            iterations,  # The inner loop needs this many iterations for one vector.
            expert_count,
            expert_outputs,  # The number of outputs of one expert.
            experts_per_token,
            vectors_per_token,
        ) = unpack(arguments, 12)
        panels = weights_of(arguments)  # The weights lie in panels of PANEL_WIDTH outputs each.
        bounds, choices = _sort_by_expert(
            run, source, vectors_width, experts_per_token, expert_count
        )

        # The workspace holds one batch's sums, and then that batch's gathered input vectors. Those
        # vectors are padded, so that they do not compete for one set of the CPU's cache.
        vector_floats = iterations * input_step_bytes // FLOAT_BYTES
        gathered_stride = FLOAT_BYTES * padded_row_stride(vector_floats)
        gathered_floats = min(TOKENS_PER_READ, len(choices)) * gathered_stride // FLOAT_BYTES
        workspace = np.empty(SUMS_FLOATS + gathered_floats, np.float32)
        sums = rounded_up(start_of(workspace), CACHE_LINE_BYTES)
        gathered = sums + TOKENS_PER_READ * PANEL_ROW_BYTES

        experts_read = 0
        for expert in range(expert_count):
            if bounds[expert + 1] > bounds[expert]:
                experts_read += 1
            for first in range(bounds[expert], bounds[expert + 1], TOKENS_PER_READ):
                batch_size = min(TOKENS_PER_READ, bounds[expert + 1] - first)
                for index in range(batch_size):
                    token, rank = divmod(choices[first + index], experts_per_token)
                    # With one vector for all the experts, this offset is always 0.
                    vector_offset = FLOAT_BYTES * vector_floats * (rank % vectors_per_token)
                    vector = address_of(run, prepared, token) + vector_offset
                    copy_floats(vector, gathered + index * gathered_stride, vector_floats)

                for panel in share_of(run, share, expert_outputs // PANEL_WIDTH):
                    matrix_row = expert * expert_outputs + panel * PANEL_WIDTH
                    # Each panel takes `iterations * weight_step_bytes` bytes.
                    weights = panels + (matrix_row // PANEL_WIDTH) * iterations * weight_step_bytes
                    multiply_panel(
                        tile_name,
                        sizes,
                        batch_size,
                        gathered,
                        gathered_stride,
                        weights,
                        bias + FLOAT_BYTES * matrix_row,
                        iterations,
                        sums,
                    )

                    for index in range(batch_size):
                        token, rank = divmod(choices[first + index], experts_per_token)
                        first_output = rank * expert_outputs + panel * PANEL_WIDTH
                        result = address_of(run, target, token) + FLOAT_BYTES * first_output
                        copy_floats(sums + PANEL_ROW_BYTES * index, result, PANEL_WIDTH)

        floats(experts_read_address, 1)[0] = experts_read
        # This write keeps `workspace` alive until here. numba frees an array after its last use,
        # and the loops above used only its address.
        workspace[0] = 0

    return compile_step(multiply, tile_name)


@helper
def _sort_by_expert(
    run: int, source: int, first_column: int, experts_per_token: int, expert_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort all the choices by their expert, with a counting sort. Return `bounds` and `choices`.

    A choice is numbered `token * experts_per_token + rank`. Expert e has the choices
    `choices[bounds[e] : bounds[e + 1]]`. A token's row of the buffer `source` names its experts
    from `first_column` on.
    """
    choice_count = token_count(run) * experts_per_token
    bounds = np.zeros(expert_count + 2, np.int64)
    memory = np.empty((2, choice_count), np.int64)
    expert_of = memory[0]
    choices = memory[1]

    # Expert e's count goes to bounds[e + 2]. The running sum then puts its start at bounds[e + 1].
    for choice in range(choice_count):
        address = address_of(run, source, choice // experts_per_token) + FLOAT_BYTES * first_column
        expert = int(floats(address, experts_per_token)[choice % experts_per_token])
        # Clamping keeps an invalid index from writing outside the arrays.
        expert = min(max(expert, 0), expert_count - 1)
        expert_of[choice] = expert
        bounds[expert + 2] += 1
    for expert in range(expert_count):
        bounds[expert + 2] += bounds[expert + 1]

    # Placing expert e's choices moves bounds[e + 1] from that expert's start to its end.
    for choice in range(choice_count):
        expert = expert_of[choice]
        choices[bounds[expert + 1]] = choice
        bounds[expert + 1] += 1
    return bounds, choices
