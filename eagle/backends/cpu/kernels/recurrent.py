"""Compiled steps for recurrent layers on a tree: short convolutions, the delta rule and Mamba2.

`eagle.nn.recurrent` has the plain definitions, and describes the four tensors of the cache that
these steps use. A forward pass changes no row's committed state, which is the state after its
accepted text. It saves each token's update in a temporary entry of the cache, the token's scratch
slot. `advance` later applies the slots of the accepted path.

Each node's state is computed from its parent's state, so a token gets the same bits in any tree. A
thread holds one working state, for one head. To reach another branch of the tree, the thread starts
again from the row's committed state, and applies the scratch slots of that branch's ancestors.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
`block_of(run)` returns the forward pass's *block*: its tree mask, its page table, and the number of
new tokens in each row of the batch. A run's *context* is a list of integers that Python passed to
`Program.run`.

The functions that take a `Vectors` emit SIMD instructions. `vectors.at(address, count, stride=1)`
is the pointer that lies `count * stride` bytes past `address`.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from eagle.backends.cpu.kernels.block import (
    block_of,
    cache_tensor_at,
    cache_tensor_of,
    describe_tensors,
    entry_address,
    scratch_slot_of,
)
from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    CACHE_LINE_FLOATS,
    FLOAT_BYTES,
    INT64_BYTES,
    ceil_div,
    copy_floats,
    floats,
    helper,
    pointer,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.program import (
    Program,
    address_of,
    context_of,
    lazy_step,
    share_of,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import (
    FLOAT,
    INDEX,
    Value,
    Vectors,
    bits_of,
    constant,
    vector_loop,
)

_PREFETCH_BYTES = 4096  # A state is prefetched this far ahead of where it is read.

# `advance` takes a table in which each entry describes one accepted path. These are its columns.
_BATCH_ROW = 0  # The row of the batch whose scratch slots the path reads.
_STATE_PAGE = 1  # The page of the committed state that the path updates.
_PATH_LENGTH = 2
_PATH = 3  # The columns from here on hold the path's scratch slots.
# `advance` starts its context with this many integers. The descriptions of the tensors follow them.
_ADVANCE_FIELDS = 5


class _SlotOffsets(NamedTuple):
    """Where one head's data lies in a scratch slot, in bytes.

    A slot holds the keys of all key heads, then the updates of all heads, then their log decays.
    """

    key: int
    update: int
    log_decay: int


@lazy_step
def convolve(run: int, arguments: int, share: int) -> None:
    """Convolve over the inputs of each token and its nearest ancestors, channel by channel.

    `weights` is the address of floats [1 + kernel_size, channels]. Its first row is the bias. The
    other rows are the convolution's weights, starting with the weights for the newest token.

    The cache's tensor at `tensor_index` is [pages, window_length, layers, channels]. It holds each
    row's window, which is its last committed inputs. The next tensor holds the inputs of the
    scratch slots.
    """
    input_buffer, output_buffer, tensor_index, layer, weights = unpack(arguments, 5)
    block = block_of(run)
    windows = cache_tensor_of(run, tensor_index)
    scratch = cache_tensor_of(run, tensor_index + 1)
    window_length = windows.axis1
    all_channels = windows.entry_size

    # The threads share out the channels, in whole cache lines.
    cache_lines = share_of(run, share, ceil_div(all_channels, CACHE_LINE_FLOATS))
    offset = CACHE_LINE_BYTES * cache_lines.start
    channels = (
        min(CACHE_LINE_FLOATS * cache_lines.stop, all_channels)
        - CACHE_LINE_FLOATS * cache_lines.start
    )
    if channels <= 0:
        return

    for flat_token in range(len(block.lengths) * block.tokens):
        row, token = divmod(flat_token, block.tokens)
        slot = scratch_slot_of(block, token)
        output = address_of(run, output_buffer, flat_token) + offset
        in_scratch = entry_address(scratch, row, slot, layer) + offset
        copy_floats(address_of(run, input_buffer, flat_token) + offset, in_scratch, channels)
        copy_floats(weights + offset, output, channels)  # The sum starts at the bias.

        # Walk back from the token through its ancestors, until the kernel is covered.
        for lag in range(window_length + 1):
            if slot >= 0:
                inputs = floats(entry_address(scratch, row, slot, layer) + offset, channels)
            else:
                # Inputs from before the tree's root come from the window. There `slot` is negative,
                # and counts back from the window's end.
                page = block.state_pages[row]
                in_window = entry_address(windows, page, window_length + slot, layer)
                inputs = floats(in_window + offset, channels)

            sums = floats(output, channels)
            lag_offset = FLOAT_BYTES * all_channels * (lag + 1)
            lag_weights = floats(weights + lag_offset + offset, channels)
            for i in range(channels):
                sums[i] += lag_weights[i] * inputs[i]
            slot = _parent_slot(block.visible[row, token], slot)


@lazy_step
def scan(run: int, arguments: int, share: int) -> None:
    """Update the state S [key_dim, value_dim] of each token's parent, and output `query @ S`.

        decay = exp(log_decay)
        update = gate * (value - decay * key @ S)    # Without `has_gate`, update = value.
        S = decay * S + outer(key, update)

    A token's row of `input_buffer` holds its queries, keys, values, log decays and then any gates.
    The cache's tensor at `tensor_index` holds the committed states, as
    [pages, layers, heads, key_dim, value_dim]. The next tensor holds the scratch slots.
    """
    input_buffer, output_buffer, tensor_index, layer, key_heads, value_dim, has_gate = unpack(
        arguments, 7
    )
    block = block_of(run)
    states = cache_tensor_of(run, tensor_index)
    scratch = cache_tensor_of(run, tensor_index + 1)
    heads = states.axis2  # The axes are [pages, layers, heads, ...].
    key_dim = states.entry_size // value_dim
    queries_bytes = FLOAT_BYTES * key_heads * key_dim
    # The workspace has room to spare, so that the working state can start at a CPU cache line.
    workspace = np.empty(states.entry_size + CACHE_LINE_FLOATS, np.float32)
    working_state = rounded_up(start_of(workspace), CACHE_LINE_BYTES)

    for task in share_of(run, share, len(block.lengths) * heads):
        row, head = divmod(task, heads)
        offsets = _slot_offsets(head, heads, key_heads, key_dim, value_dim)
        committed_state = entry_address(states, block.state_pages[row], layer, head)
        working_slot = -1  # The working state is the state after this slot's token.

        for token in range(block.tokens):
            slot = scratch_slot_of(block, token)
            visible = block.visible[row, token]
            parent = _parent_slot(visible, slot)

            # Find the parent's state. If the working state is not the parent's, rebuild it by
            # applying every ancestor's slot to the committed state.
            if parent >= 0 and parent == working_slot:
                state = working_state
            else:
                state = committed_state
                for ancestor in range(parent + 1):
                    if visible[ancestor]:
                        ancestor_address = entry_address(scratch, row, ancestor, layer)
                        state_update = _state_update(
                            state, working_state, key_dim, value_dim, ancestor_address, offsets
                        )
                        _apply(state_update)
                        state = working_state

            # After its queries, a token's inputs are laid out as a scratch slot is.
            flat_token = row * block.tokens + token
            queries = address_of(run, input_buffer, flat_token)
            output = address_of(run, output_buffer, flat_token) + FLOAT_BYTES * head * value_dim
            slot_address = entry_address(scratch, row, slot, layer)
            inputs = queries + queries_bytes
            copy_floats(inputs + offsets.key, slot_address + offsets.key, key_dim)
            copy_floats(inputs + offsets.update, slot_address + offsets.update, value_dim)
            copy_floats(inputs + offsets.log_decay, slot_address + offsets.log_decay, 1)

            if has_gate:
                # The output is not written yet, so its memory can hold `key @ S` for a moment.
                _multiply_by_state((state, key_dim, value_dim, slot_address + offsets.key, output))
                update = floats(slot_address + offsets.update, value_dim)
                predicted = floats(output, value_dim)
                decay = np.exp(floats(slot_address + offsets.log_decay, 1)[0])
                gate = floats(inputs + offsets.log_decay + FLOAT_BYTES * heads, 1)[0]
                for i in range(value_dim):
                    update[i] = gate * (update[i] - decay * predicted[i])

            query = queries + offsets.key  # The queries are laid out as the keys are.
            state_update = _state_update(
                state, working_state, key_dim, value_dim, slot_address, offsets
            )
            _apply_and_query((query, output, *state_update))
            working_slot = slot

    # This write keeps `workspace` alive until here. numba frees an array after its last use, and
    # the loops above used only its address.
    workspace[0] = 0


def advance(tensors: list[Tensor], accepted_paths: Tensor, key_heads: int, value_dim: int) -> None:
    """Commit accepted paths: apply their scratch slots to the rows' windows and states.

    `tensors` are the four fields of a `Recurrent`. `accepted_paths` is [paths, 3 + max_length].
    Each path is described by the row of the batch that it belongs to, the page of the state to
    change, its length, and then its scratch slots.
    """
    path_count, columns = accepted_paths.shape
    context = [accepted_paths.data_ptr(), path_count, columns, key_heads, value_dim]
    context += describe_tensors(tensors)
    # A program needs an input, but this one reads everything from its context.
    unused_input = torch.empty(1, 1, device="cpu")
    _advancing_program().run(unused_input, context)


@cache
def _advancing_program() -> Program:
    program = Program(input_width=1, output_width=1)
    program.add(_advance())
    return program


@lazy_step
def _advance(run: int, arguments: int, share: int) -> None:
    """Apply the scratch slots of accepted paths to the committed windows and states.

    `advance` has put all the arguments in the run's context. Each entry of `paths` holds a row of
    the batch, the page of the state to change, the path's length, and then its scratch slots.
    """
    context = context_of(run)
    paths_address, path_count, column_count, key_heads, value_dim = unpack(context, _ADVANCE_FIELDS)
    paths = numba.carray(pointer(paths_address, np.int64), (path_count, column_count))
    tensors = context + _ADVANCE_FIELDS * INT64_BYTES
    windows = cache_tensor_at(tensors, 0)  # [pages, window_length, layers, channels]
    scratch_inputs = cache_tensor_at(tensors, 1)  # [rows, slots, layers, channels]
    states = cache_tensor_at(tensors, 2)  # [pages, layers, heads, key_dim, value_dim]
    scratch = cache_tensor_at(tensors, 3)  # [rows, slots, layers, width]

    # Each window slides forward by the path's length, and takes in the path's inputs.
    window_length = windows.axis1
    convolution_layers = windows.axis2
    for task in share_of(run, share, path_count * convolution_layers):
        path = paths[task // convolution_layers]
        layer = task % convolution_layers
        page = path[_STATE_PAGE]
        for index in range(window_length):
            old_index = index + path[_PATH_LENGTH]
            if old_index < window_length:
                inputs = entry_address(windows, page, old_index, layer)
            else:
                slot = path[_PATH + old_index - window_length]
                inputs = entry_address(scratch_inputs, path[_BATCH_ROW], slot, layer)
            copy_floats(inputs, entry_address(windows, page, index, layer), windows.entry_size)

    # Each state steps through the path's slots, in place.
    scan_layers = states.axis1
    heads = states.axis2
    key_dim = states.entry_size // value_dim
    for task in share_of(run, share, path_count * scan_layers * heads):
        path = paths[task // heads // scan_layers]
        layer = task // heads % scan_layers
        head = task % heads
        offsets = _slot_offsets(head, heads, key_heads, key_dim, value_dim)
        state = entry_address(states, path[_STATE_PAGE], layer, head)
        for depth in range(path[_PATH_LENGTH]):
            slot_address = entry_address(scratch, path[_BATCH_ROW], path[_PATH + depth], layer)
            _apply(_state_update(state, state, key_dim, value_dim, slot_address, offsets))


@helper
def _parent_slot(visible: np.ndarray, slot: int) -> int:
    """Return the scratch slot of a node's parent, which is the last visible slot before `slot`.

    For the root the result is -1. For a negative `slot` it is `slot - 1`, so repeated calls go on
    counting back through the committed text.
    """
    slot -= 1
    while slot >= 0 and not visible[slot]:
        slot -= 1
    return slot


@helper
def _slot_offsets(
    head: int, heads: int, key_heads: int, key_dim: int, value_dim: int
) -> _SlotOffsets:
    """Return the byte offsets of one head's key, update and log decay in a scratch slot.

    A slot holds the keys of all key heads, then the updates of all heads, then their log decays.
    """
    key_head = head // (heads // key_heads)
    updates_start = key_heads * key_dim
    log_decays_start = updates_start + heads * value_dim
    return _SlotOffsets(
        key=FLOAT_BYTES * key_dim * key_head,
        update=FLOAT_BYTES * (updates_start + head * value_dim),
        log_decay=FLOAT_BYTES * (log_decays_start + head),
    )


@helper
def _state_update(
    old_state: int,
    new_state: int,
    key_dim: int,
    value_dim: int,
    slot_address: int,
    offsets: _SlotOffsets,
) -> tuple[int, ...]:
    """Return the arguments of `_apply` for the scratch slot at `slot_address`."""
    log_decay = floats(slot_address + offsets.log_decay, 1)[0]
    decay_bits = bits_of(np.exp(log_decay))
    key = slot_address + offsets.key
    update = slot_address + offsets.update
    return old_state, new_state, key_dim, value_dim, decay_bits, key, update


@vector_loop
def _apply(vectors: Vectors, *state_update: Value) -> None:
    """Update a state, as `_updated_vectors` describes."""
    for _ in _updated_vectors(vectors, *state_update):
        pass


@vector_loop
def _apply_and_query(vectors: Vectors, query: Value, out: Value, *state_update: Value) -> None:
    """Update a state, and write `query` [key_dim] times the new state to `out`.

    Doing both at once saves a pass over the state, which is too large for the L1 cache.
    """
    _, _, _, value_dim, *_ = state_update
    for offset, _ in vectors.loop_over_floats(value_dim):
        vectors.store(constant(0), vectors.at(out, offset))

    for row, offset, state_part in _updated_vectors(vectors, *state_update):
        query_number = vectors.broadcast(vectors.load(vectors.at(query, row, FLOAT_BYTES), FLOAT))
        out_pointer = vectors.at(out, offset)
        total = vectors.multiply_add(query_number, state_part, vectors.load(out_pointer))
        vectors.store(total, out_pointer)


def _updated_vectors(
    vectors: Vectors,
    old_state: Value,
    new_state: Value,
    key_dim: Value,
    value_dim: Value,
    decay_bits: Value,
    key: Value,
    update: Value,
) -> Iterator[tuple[Value, Value, Value]]:
    """Emit a loop that writes `decay * old_state + outer(key, update)` to `new_state`.

    The states are [key_dim, value_dim], and may have the same address. For each SIMD vector of the
    new state, this yields its row, its offset in bytes within the row, and the vector itself.

    `decay_bits` holds the bits of the float32 `decay`, because a `vector_loop` takes only integers.
    Only whole SIMD vectors are read and written, so `value_dim` must be a multiple of their length.
    """
    decay = vectors.broadcast_bits(decay_bits)
    row_bytes = vectors.builder.mul(value_dim, INDEX(FLOAT_BYTES))
    for row in vectors.loop(key_dim):
        key_number = vectors.broadcast(vectors.load(vectors.at(key, row, FLOAT_BYTES), FLOAT))
        old_row = vectors.at(old_state, row, row_bytes)
        new_row = vectors.at(new_state, row, row_bytes)
        for offset, _ in vectors.loop_over_floats(value_dim):
            old_pointer = vectors.at(old_row, offset)
            vectors.prefetch(vectors.at(old_pointer, _PREFETCH_BYTES))
            decayed = vectors.builder.fmul(vectors.load(old_pointer), decay)
            update_part = vectors.load(vectors.at(update, offset))
            result = vectors.multiply_add(key_number, update_part, decayed)
            vectors.store(result, vectors.at(new_row, offset))
            yield row, offset, result


@vector_loop
def _multiply_by_state(
    vectors: Vectors, state: Value, key_dim: Value, value_dim: Value, query: Value, out: Value
) -> None:
    """Write `query` [key_dim] times `state` [key_dim, value_dim] to `out`.

    Only whole SIMD vectors are read and written, so `value_dim` must be a multiple of their length.
    """
    row_bytes = vectors.builder.mul(value_dim, INDEX(FLOAT_BYTES))
    for offset, _ in vectors.loop_over_floats(value_dim):
        vectors.store(constant(0), vectors.at(out, offset))

    for row in vectors.loop(key_dim):
        query_number = vectors.broadcast(vectors.load(vectors.at(query, row, FLOAT_BYTES), FLOAT))
        state_row = vectors.at(state, row, row_bytes)
        for offset, _ in vectors.loop_over_floats(value_dim):
            state_pointer = vectors.at(state_row, offset)
            vectors.prefetch(vectors.at(state_pointer, _PREFETCH_BYTES))
            state_part = vectors.load(state_pointer)
            out_pointer = vectors.at(out, offset)
            total = vectors.multiply_add(query_number, state_part, vectors.load(out_pointer))
            vectors.store(total, out_pointer)
