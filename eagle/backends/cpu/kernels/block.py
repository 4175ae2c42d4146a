"""What the steps of a forward pass know about its tokens' mask, and about the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import helper, pointer
from eagle.backends.cpu.kernels.program import context_of, unpack
from eagle.core.pages import PAGE

_FIELDS = 9  # The context has this many numbers before its tensors.


class Block(NamedTuple):
    tokens: int  # In each row. They fill the last of its scratch slots.
    scratch: int
    lengths: Any  # [rows]
    depths: Any  # [rows, scratch]
    visible: Any  # [rows, tokens, scratch]
    table: Any  # [rows, pages]
    states: Any  # [rows] The page of each row's recurrent state, if the model has one.


class Stored(NamedTuple):
    """One of a cache's float32 tensors: [any, second, third, ...]."""

    address: int
    second: int
    third: int
    size: int  # The numbers in the remaining axes.


def describe_block(
    lengths: Tensor,
    depths: Tensor,
    visible: Tensor,
    table: Tensor,
    states: Tensor,
    tensors: Sequence[Tensor],
) -> list[int]:
    """Return the context for `Program.run`. The caller must keep these contiguous tensors."""
    addresses = (each.data_ptr() for each in (lengths, depths, visible, table, states))
    return [*visible.shape, table.shape[1], *addresses, *describe_tensors(tensors)]


def describe_tensors(tensors: Sequence[Tensor]) -> list[int]:
    return [n for each in tensors for n in (each.data_ptr(), *each.shape[1:3], each.stride(2))]


@helper
def block_of(run: int) -> Block:
    rows, tokens, scratch, pages, lengths, depths, visible, table, states = unpack(
        context_of(run), _FIELDS
    )
    return Block(
        tokens,
        scratch,
        numba.carray(pointer(lengths, np.int64), (rows,)),
        numba.carray(pointer(depths, np.int64), (rows, scratch)),
        numba.carray(pointer(visible, np.uint8), (rows, tokens, scratch)),
        numba.carray(pointer(table, np.int64), (rows, pages)),
        numba.carray(pointer(states, np.int64), (rows,)),
    )


@helper
def stored_at(address: int, number: int) -> Stored:
    """Read one entry of `describe_tensors`."""
    start, second, third, size = unpack(address + 32 * number, 4)
    return Stored(start, second, third, size)


@helper
def tensor_of(run: int, number: int) -> Stored:
    return stored_at(context_of(run) + 8 * _FIELDS, number)


@helper
def entry(tensor: Stored, first: int, second: int, third: int) -> int:
    """Return the address of `tensor[first, second, third]`."""
    place = (first * tensor.second + second) * tensor.third + third
    return tensor.address + 4 * tensor.size * place


@helper
def position_of(block: Block, row: int, scratch_slot: int) -> int:
    return block.lengths[row] + block.depths[row, scratch_slot]


@helper
def cached_vector(block: Block, pages: Stored, plane: int, row: int, head: int, slot: int) -> int:
    """Return the address of a key or a value. `pages` is [pages, planes, heads, PAGE, width]."""
    first = entry(pages, block.table[row, slot // PAGE], plane, head)
    return first + 4 * (pages.size // PAGE) * (slot % PAGE)
