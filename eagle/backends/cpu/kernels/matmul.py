"""A compiled matrix product that reads its weights once, at the memory's full speed.

For a few tokens the arithmetic takes less time than reading the weights, so a small tree costs
little more than one token. The weights are stored in the order in which they are read, and the next
ones are prefetched while the present ones are multiplied. The loops are, from the outside in:

1. *Batches* of at most TOKENS_PER_READ tokens. The weights are read once for each batch.
2. *Panels*, each of which holds the weights of PANEL_WIDTH outputs. The threads divide them up.
3. *Chunks* of a panel's inputs, which are small enough to stay in the L1 cache.
4. *Passes* over a chunk, each for as many tokens as the inner loop (a `Tile`) has registers for.

The inner loop takes one input channel in each iteration, or one group of channels if the weights
are quantized. A matrix's `steps` is the number of iterations that cover all its inputs, and a size
in `..._step_bytes` is what one iteration reads. Those are not the steps of a `Program`.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    INTEGER_DOTS,
    LANES,
    WIDENS_FLOAT16,
    ceil_div,
    copy_floats,
    floats,
    helper,
    pointer,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.copies import copy_rows
from eagle.backends.cpu.kernels.float_tile import float_tile
from eagle.backends.cpu.kernels.integer_tile import SCALE_TYPES, integer_tile
from eagle.backends.cpu.kernels.program import (
    Buffer,
    Program,
    Switch,
    address_of,
    compile_step,
    lazy_step,
    row_of,
    share_of,
    stride_of,
    token_count,
    unpack,
    weights_of,
)
from eagle.backends.cpu.kernels.vectors import (
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    Value,
    Vectors,
    typed_loop,
    vector_loop,
)
from eagle.backends.cpu.kernels.weight_memory import allocate
from eagle.core.tensors import holds_exactly

# These are the inner loops, by name. The first four multiply in float32, and are named after the
# type in which their weights are stored. The others multiply integers. Their names also give the
# CPU's instructions for dot products and the type of the scales, as in "int4 avx2 bfloat16".
TILES = {name: float_tile(name) for name in ("float32", "float16", "bfloat16", "int8")}
TILES |= {
    f"int{bits} {instructions} {scale_type}": integer_tile(bits, instructions, scale_type)
    for bits in (8, 4)
    for instructions in INTEGER_DOTS
    for scale_type in SCALE_TYPES
}

TOKENS_PER_READ = 96
# The number of floats to allocate for the sums of one batch with one panel. One extra row leaves
# room to align the sums to a cache line.
SUMS_FLOATS = (TOKENS_PER_READ + 1) * PANEL_WIDTH
_CHUNK_BYTES = 16384
_MAX_INT8 = 127
_TRANSPOSED_AT_ONCE = 256


class Product:
    """A function that maps each token's input vector to its output vector.

    `inputs` and `outputs` are the lengths of those two vectors.

    The function can be added to a larger program, or be called on a tensor by itself.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self._standalone: Program | None = None

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Append to `program` the steps that compute `target` from `source`."""
        raise NotImplementedError

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        """See `PackedLinear.refill`. The programs that hold this product see the new weights."""
        raise NotImplementedError

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._standalone is None:
            program = Program(self.inputs, self.outputs)
            self.add_to(program, program.input, program.output)
            self._standalone = program
        return self._standalone.run(inputs)


class PackedMatrix(Product):
    """The product `source @ weight.T + bias`. A subclass packs the weights into panels."""

    tile: str
    """The key in `TILES` of the inner loop that reads these panels."""
    steps: int
    """How many iterations the inner loop needs to cover all the input channels."""
    panels: Tensor
    """The packed weights, as bytes."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(inputs=weight.shape[1], outputs=weight.shape[0])
        self.bias = torch.zeros(rounded_up(self.outputs, PANEL_WIDTH), device="cpu")
        self._step = Switch()

    def _allocate(self, tile: str, size: int) -> None:
        """Take `size` bytes for the panels, which the inner loop `TILES[tile]` will read."""
        self.tile = tile
        self.panels = allocate(size)
        self._step.point_to(_multiplying_step(tile), self.panels)

    def _store_bias(self, bias: Tensor | None) -> None:
        if bias is not None:
            self.bias[: self.outputs] = bias

    def prepare_inputs(self, program: Program, source: Buffer, width: int) -> Buffer:
        """Return a buffer with each token's first `width` numbers, as the inner loop reads them.

        If `source` must be copied or quantized for that, the step that does so is appended to
        `program`.
        """
        raise NotImplementedError

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        """Append this product to `program`, reading the buffer `source` and writing `target`."""
        prepared = self.prepare_inputs(program, source, self.inputs)
        self._step.add_to(
            program,
            prepared,
            target,
            self.bias.data_ptr(),
            self.steps,  # The inner loop needs this many iterations for one panel.
            self.outputs,
        )


class Panels(PackedMatrix):
    """A matrix that is multiplied in float32, but stored in the smallest lossless dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight)
        self.steps = self.inputs  # The inner loop takes one input channel in each iteration.
        self._allocate_as(narrowest(weight))
        self._store(weight, bias)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        # One step of an optimizer is enough to leave weights that no longer fit in 16 bits.
        must_move = not holds_exactly(self._dtype, weight)
        if must_move:
            self._allocate_as(narrowest(weight))
        self._store(weight, bias)
        return must_move

    def _allocate_as(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        size = rounded_up(self.outputs, PANEL_WIDTH) * self.inputs * dtype.itemsize
        self._allocate(str(dtype).removeprefix("torch."), size)

    def _store(self, weight: Tensor, bias: Tensor | None) -> None:
        self._store_bias(bias)
        dtype = self._dtype
        rows = weight.to(dtype).contiguous()
        # The weights are rearranged by a `Program`, which is five times as fast as torch's copy.
        packing = Program(input_width=1, output_width=1)
        packing.add(
            _arrange_in_panels(),
            rows.data_ptr(),
            self.panels.data_ptr(),
            self.outputs,
            self.inputs,
            dtype.itemsize,
            dtype == torch.bfloat16,
        )
        packing.run(torch.empty(1, 1, dtype=torch.float32, device="cpu"))  # The input is not read.

    def prepare_inputs(self, program: Program, source: Buffer, width: int) -> Buffer:
        if source != program.input:
            return source
        # The rows of the program's input are contiguous, and may collide in the CPU's cache. So
        # they are copied to a scratch buffer, whose rows are padded to avoid that.
        spaced = program.buffer("spaced", width)
        program.add(copy_rows(), source, spaced, width)
        return spaced


@lazy_step
def _arrange_in_panels(run: int, arguments: int, share: int) -> None:
    """Copy the weights [outputs, inputs] at `source` to [panels, inputs, PANEL_WIDTH] at `target`.

    A panel's outputs fill two vectors, called its halves, with one output in each lane. With
    `interleaves`, the two halves alternate, as `Vectors.load_bfloat16_halves` needs them.
    """
    source, target, outputs, inputs, item_bytes, interleaves = unpack(arguments, 6)
    for panel in share_of(run, share, ceil_div(outputs, PANEL_WIDTH)):
        offset = panel * PANEL_WIDTH * inputs * item_bytes
        rows = source + offset
        packed = target + offset
        sizes = (min(PANEL_WIDTH, outputs - panel * PANEL_WIDTH), inputs)
        # Only the size of a weight matters for copying it, and not its type.
        if item_bytes == 4:
            _transpose(pointer(rows, np.int32), pointer(packed, np.int32), sizes, interleaves)
        elif item_bytes == 2:
            _transpose(pointer(rows, np.int16), pointer(packed, np.int16), sizes, interleaves)
        else:
            _transpose(pointer(rows, np.int8), pointer(packed, np.int8), sizes, interleaves)


@helper
def _transpose(rows: Any, panel: Any, sizes: tuple[int, int], interleaves: int) -> None:
    """Copy one panel's `rows`, whose `sizes` are its numbers of outputs and of inputs."""
    outputs, inputs = sizes
    # The inputs are taken in blocks, so that the part of the panel being written stays in L1.
    for first_input in range(0, inputs, _TRANSPOSED_AT_ONCE):
        end_input = min(first_input + _TRANSPOSED_AT_ONCE, inputs)
        for output in range(outputs):
            place = output % LANES * 2 + output // LANES if interleaves else output
            for i in range(first_input, end_input):
                panel[i * PANEL_WIDTH + place] = rows[output * inputs + i]


class RowScaledPanels(Panels):
    """A matrix that is rounded to int8, with a scale for each output, and multiplied in float32."""

    def __init__(self, weight: Tensor) -> None:
        integers, self._scales = _rounded_rows(weight)
        super().__init__(integers, bias=None)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        integers, scales = _rounded_rows(weight.float())
        self._scales.copy_(scales)
        return super().refill(integers, bias)

    def add_to(self, program: Program, source: Buffer, target: Buffer) -> None:
        super().add_to(program, source, target)
        program.add(_scale_outputs(), target, self._scales.data_ptr(), self.outputs)


def _rounded_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row of `weight` to int8. Return the integers, and the scale of each row."""
    # The lower limit keeps a row of zeros from being divided by zero.
    scales = weight.abs().amax(1).clamp_(min=1e-30) / _MAX_INT8
    integers = (weight / scales[:, None]).round_().to(torch.int8)
    return integers, scales


@lazy_step
def _scale_outputs(run: int, arguments: int, share: int) -> None:
    """Multiply each token's row of the buffer `target` by the floats at the address `scales`."""
    target, scales, width = unpack(arguments, 3)
    factors = floats(scales, width)
    for token in share_of(run, share, token_count(run)):
        outputs = row_of(run, target, token, width)
        for i in range(width):
            outputs[i] *= factors[i]


def narrowest(weight: Tensor) -> torch.dtype:
    """Return the smallest dtype that holds `weight` exactly and that `float_tile` can read."""
    half_types = [torch.bfloat16]
    if WIDENS_FLOAT16:
        half_types.append(torch.float16)
    if weight.dtype == torch.int8 or weight.dtype in half_types:
        return weight.dtype

    for dtype in half_types:
        if holds_exactly(dtype, weight):
            return dtype
    return torch.float32


def tile_sizes(tile_name: str) -> tuple[int, int, int]:
    """Return a tile's sizes as a plain tuple, which a compiled closure can hold as a constant."""
    tile = TILES[tile_name]
    return tile.max_tokens, tile.input_step_bytes, tile.weight_step_bytes


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _run_tile(typing_context: Any, tile_name: Any, integers: Any) -> Any:
    """Run the inner loop `TILES[tile_name]`. The name must be a constant.

    `integers` is the tuple of the loop's arguments, which are addresses and sizes.

    Kernels refer to a tile by its name, because numba cannot cache a closure that captures an
    intrinsic.
    """
    if not isinstance(tile_name, numba.types.StringLiteral):
        return None  # This tells numba that the intrinsic does not accept these argument types.
    return typed_loop(TILES[tile_name.literal_value].emit, tile_name, integers)


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def multiply_panel(
    tile_name: str,
    sizes: tuple[int, int, int],
    tokens: int,
    inputs: int,
    input_stride: int,
    panel: int,
    bias: int,
    iterations: int,
    sums: int,
) -> None:
    """Multiply some tokens by one panel, add the bias, and write `sums` [tokens, PANEL_WIDTH].

    `inputs`, `panel`, `bias` and `sums` are addresses. `sizes` is the result of `tile_sizes`.
    `iterations` is how many iterations of the inner loop cover all the input channels.
    """
    max_tile_tokens, input_step_bytes, weight_step_bytes = sizes
    chunk_iterations = _CHUNK_BYTES // weight_step_bytes
    passes = ceil_div(tokens, max_tile_tokens)
    # Each pass over a chunk prefetches an equal part of the next chunk.
    prefetch_stride = ceil_div(weight_step_bytes, passes)
    # The tokens are split as evenly as possible. The first `longer_passes` passes take one extra
    # token each.
    tokens_per_pass = tokens // passes
    longer_passes = tokens % passes

    for token in range(tokens):
        copy_floats(bias, sums + PANEL_ROW_BYTES * token, PANEL_WIDTH)

    for first_iteration in range(0, iterations, chunk_iterations):
        iteration_count = min(chunk_iterations, iterations - first_iteration)
        chunk = panel + first_iteration * weight_step_bytes
        next_chunk = chunk + chunk_iterations * weight_step_bytes
        first_token = 0
        for pass_index in range(passes):
            pass_tokens = tokens_per_pass + 1 if pass_index < longer_passes else tokens_per_pass
            pass_inputs = inputs + first_token * input_stride + first_iteration * input_step_bytes
            pass_sums = sums + PANEL_ROW_BYTES * first_token
            prefetch_start = next_chunk + pass_index * iteration_count * prefetch_stride
            _run_tile(
                tile_name,
                (
                    pass_tokens,
                    iteration_count,
                    pass_inputs,
                    input_stride,
                    chunk,
                    pass_sums,
                    prefetch_start,
                    prefetch_stride,
                ),
            )
            first_token += pass_tokens


@vector_loop
def _claim_results(vectors: Vectors, results: Value, stride: Value, tokens: Value) -> None:
    """Prefetch the memory to which one panel's results for some tokens will be written.

    Another thread has usually read that memory in an earlier step. Taking it back from a distant
    core is slow, so that is begun before the panel's arithmetic.
    """
    for token in vectors.loop(tokens):
        for line in range(0, PANEL_ROW_BYTES, CACHE_LINE_BYTES):
            vectors.prefetch_for_writing(vectors.at(vectors.at(results, token, stride), line))


@cache
def _multiplying_step(tile_name: str) -> Any:
    """Compile the program step that multiplies a buffer by a `PackedMatrix`.

    `TILES[tile_name]` is the inner loop that it uses.
    """
    sizes = tile_sizes(tile_name)
    weight_step_bytes = TILES[tile_name].weight_step_bytes

    def multiply(run: int, arguments: int, share: int) -> None:
        # `source` and `target` are buffers, and `panels` and `bias` are addresses. The inner loop
        # needs `iterations` iterations for one panel.
        _switch, source, target, bias, iterations, outputs = unpack(arguments, 6)
        panels = weights_of(arguments)
        tokens = token_count(run)
        input_stride = stride_of(run, source)
        batches = ceil_div(tokens, TOKENS_PER_READ)
        workspace = np.empty(SUMS_FLOATS, np.float32)
        sums = rounded_up(start_of(workspace), CACHE_LINE_BYTES)

        for batch in range(batches):
            first_token = batch * tokens // batches
            batch_tokens = (batch + 1) * tokens // batches - first_token
            inputs = address_of(run, source, first_token)
            for panel in share_of(run, share, ceil_div(outputs, PANEL_WIDTH)):
                weights = panels + panel * iterations * weight_step_bytes
                output_offset = PANEL_ROW_BYTES * panel
                results = address_of(run, target, first_token) + output_offset
                _claim_results((results, stride_of(run, target), batch_tokens))
                multiply_panel(
                    tile_name,
                    sizes,
                    batch_tokens,
                    inputs,
                    input_stride,
                    weights,
                    bias + output_offset,
                    iterations,
                    sums,
                )

                real_outputs = min(PANEL_WIDTH, outputs - panel * PANEL_WIDTH)
                for token in range(batch_tokens):
                    result = address_of(run, target, first_token + token) + output_offset
                    copy_floats(sums + PANEL_ROW_BYTES * token, result, real_outputs)

        # This write keeps `workspace` alive until here. numba frees an array after its last use,
        # and the loops above used only its address.
        workspace[0] = 0

    return compile_step(multiply, tile_name)
