"""Compiled steps for recurrent layers on a tree. nn/recurrent.py defines them.

Each node steps from its parent's state, so a token gets the same bits in any tree. A thread holds
one state of one head. To reach another branch, it steps down again from the row's own state, with
the keys and updates that the scratch slots keep.
"""

from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

from eagle.backends.cpu.kernels.block import block_of, describe_tensors, entry, stored_at, tensor_of
from eagle.backends.cpu.kernels.compiler import copy_floats, floats, helper, pointer, start_of
from eagle.backends.cpu.kernels.program import (
    Program,
    address_of,
    context_of,
    lazy_step,
    share_of,
    unpack,
)
from eagle.backends.cpu.kernels.vectors import FLOAT, INDEX, Value, Vectors, constant, vector_loop

f32 = np.float32
_AHEAD = 4096  # A state is prefetched this many bytes ahead.
_LINE = 16  # The threads share a convolution's channels in whole cache lines.


@lazy_step
def convolve(run: int, arguments: int, share: int) -> None:
    """`weights` is [bias and then each tap from the newest, channels]."""
    source, target, tensor, layer, weights = unpack(arguments, 5)
    block, windows, scratch = block_of(run), tensor_of(run, tensor), tensor_of(run, tensor + 1)
    lines = share_of(run, share, -(-windows.size // _LINE))
    offset = 4 * _LINE * lines.start
    count = min(_LINE * lines.stop, windows.size) - _LINE * lines.start
    for flat in range(len(block.lengths) * block.tokens if count > 0 else 0):
        row, token = divmod(flat, block.tokens)
        slot, out = block.scratch - block.tokens + token, address_of(run, target, flat) + offset
        own = entry(scratch, row, slot, layer) + offset
        copy_floats(address_of(run, source, flat) + offset, own, count)
        copy_floats(weights + offset, out, count)
        for tap in range(windows.second + 1):  # The slots below 0 are the row's window.
            if slot >= 0:
                inputs = floats(entry(scratch, row, slot, layer) + offset, count)
            else:
                place = entry(windows, block.states[row], windows.second + slot, layer)
                inputs = floats(place + offset, count)
            sums = floats(out, count)
            factors = floats(weights + 4 * windows.size * (tap + 1) + offset, count)
            for i in range(count):
                sums[i] += factors[i] * inputs[i]
            slot = _seen_before(block.visible[row, token], slot)


@lazy_step
def scan(run: int, arguments: int, share: int) -> None:
    """`source` holds the queries, keys, values, log decays, and the gates if it `corrects`."""
    source, target, tensor, layer, key_heads, width, corrects = unpack(arguments, 7)
    block, states, scratch = block_of(run), tensor_of(run, tensor), tensor_of(run, tensor + 1)
    heads, depth = states.third, states.size // width
    memory = np.empty(states.size + _LINE, f32)
    work, keys = -(-start_of(memory) // 64) * 64, key_heads * depth
    for task in share_of(run, share, len(block.lengths) * heads):
        row, head = divmod(task, heads)
        key_at, update_at, decay_at = _offsets(head, heads, key_heads, depth, width)
        first, held = entry(states, block.states[row], layer, head), -1
        for token in range(block.tokens):
            slot, visible = block.scratch - block.tokens + token, block.visible[row, token]
            parent = _seen_before(visible, slot)
            state = work if 0 <= parent == held else first
            for ancestor in range(0 if state == work else parent + 1):
                if visible[ancestor]:
                    kept = entry(scratch, row, ancestor, layer)
                    _step(state, work, depth, width, kept, key_at, update_at, decay_at)
                    state = work
            given = address_of(run, source, row * block.tokens + token)
            out = address_of(run, target, row * block.tokens + token) + 4 * head * width
            kept, rest = entry(scratch, row, slot, layer), given + 4 * keys
            copy_floats(rest + key_at, kept + key_at, depth)
            copy_floats(rest + update_at, kept + update_at, width)
            copy_floats(rest + decay_at, kept + decay_at, 1)
            if corrects:
                _read((state, depth, width, kept + key_at, out))
                update, known = floats(kept + update_at, width), floats(out, width)
                decay = np.exp(floats(kept + decay_at, 1)[0])
                gate = floats(rest + decay_at + 4 * heads, 1)[0]
                for i in range(width):
                    update[i] = gate * (update[i] - decay * known[i])
            _step(state, work, depth, width, kept, key_at, update_at, decay_at)
            _read((work, depth, width, given + key_at, out))
            held = slot
    memory[0] = 0  # This keeps the array alive until now.


def advance(tensors: list[Tensor], moves: Tensor, key_heads: int, width: int) -> None:
    """Apply scratch slots to windows and states, as `Recurrent.advance` does.

    Each row of `moves` has a row of the scratch slots, a state's page, a count, and then the path.
    """
    context = [moves.data_ptr(), *moves.shape, key_heads, width, *describe_tensors(tensors)]
    _advancing().run(torch.empty(1, 1, device="cpu"), context)


@cache
def _advancing() -> Program:
    program = Program(1, 1)
    program.add(_advance())
    return program


@lazy_step
def _advance(run: int, arguments: int, share: int) -> None:
    address, count, columns, key_heads, width = unpack(context_of(run), 5)
    moves, listed = numba.carray(pointer(address, np.int64), (count, columns)), context_of(run) + 40
    windows, inputs = stored_at(listed, 0), stored_at(listed, 1)
    states, scratch = stored_at(listed, 2), stored_at(listed, 3)
    for task in share_of(run, share, count * windows.third):
        move, layer = moves[task // windows.third], task % windows.third
        for tap in range(windows.second):
            later = tap + move[2]
            if later < windows.second:
                source = entry(windows, move[1], later, layer)
            else:
                source = entry(inputs, move[0], move[3 + later - windows.second], layer)
            copy_floats(source, entry(windows, move[1], tap, layer), windows.size)
    heads, depth = states.third, states.size // width
    for task in share_of(run, share, count * states.second * heads):
        move, layer = moves[task // heads // states.second], task // heads % states.second
        key_at, update_at, decay_at = _offsets(task % heads, heads, key_heads, depth, width)
        state = entry(states, move[1], layer, task % heads)
        for n in range(move[2]):
            kept = entry(scratch, move[0], move[3 + n], layer)
            _step(state, state, depth, width, kept, key_at, update_at, decay_at)


@helper
def _seen_before(visible: np.ndarray, slot: int) -> int:
    slot -= 1
    while slot >= 0 and not visible[slot]:
        slot -= 1
    return slot


@helper
def _offsets(head: int, heads: int, key_heads: int, depth: int, width: int) -> tuple[int, int, int]:
    """Return where a scratch slot keeps a head's key, its update and its log decay, in bytes."""
    keys, key_head = key_heads * depth, head // (heads // key_heads)
    return 4 * depth * key_head, 4 * (keys + head * width), 4 * (keys + heads * width + head)


@helper
def _step(
    old: int, new: int, depth: int, width: int, kept: int, key: int, update: int, decay: int
) -> None:
    factor = f32(np.exp(floats(kept + decay, 1)[0])).view(np.int32)
    _decay_and_add((old, new, depth, width, factor, kept + key, kept + update))


@vector_loop
def _decay_and_add(
    v: Vectors,
    old: Value,
    new: Value,
    depth: Value,
    width: Value,
    decay: Value,
    key: Value,
    update: Value,
) -> None:
    """Write `decay * old + outer(key, update)`. The states are [depth, width]."""
    b, factor = v.builder, v.repeat_bits(decay)
    stride = b.mul(width, INDEX(4))
    for row in v.loop(depth):
        own = v.repeat(v.load(v.at(key, row, 4), FLOAT))
        source, target = v.at(old, row, stride), v.at(new, row, stride)
        for offset, _ in v.parts(width):
            v.prefetch(v.at(v.at(source, offset), _AHEAD))
            decayed = b.fmul(v.load(v.at(source, offset)), factor)
            v.store(
                v.multiply_add(own, v.load(v.at(update, offset)), decayed), v.at(target, offset)
            )


@vector_loop
def _read(v: Vectors, state: Value, depth: Value, width: Value, query: Value, out: Value) -> None:
    """Write `query @ state`."""
    stride = v.builder.mul(width, INDEX(4))
    for offset, _ in v.parts(width):
        v.store(constant(0), v.at(out, offset))
    for row in v.loop(depth):
        own, source = v.repeat(v.load(v.at(query, row, 4), FLOAT)), v.at(state, row, stride)
        for offset, _ in v.parts(width):
            v.prefetch(v.at(v.at(source, offset), _AHEAD))
            total = v.multiply_add(own, v.load(v.at(source, offset)), v.load(v.at(out, offset)))
            v.store(total, v.at(out, offset))
