"""Pass a forward pass's tree mask and cache to the compiled steps of a `Program`.

A *block* is the tokens that one forward pass reads, with the same number in each row of the batch.
In the cache, a row has its committed prefix and then some scratch slots, which hold the nodes of a
tree. The block's tokens take the last of those scratch slots. Any earlier ones hold the tree's
upper levels, from earlier passes.

Python flattens all this into integers with `describe_block`, and gives them to `Program.run` as its
context. A step reads them back with `block_of` and `cache_tensor_of`. Both take the step's argument
`run`, which is the address of a table that describes the present run of the program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import INT64_BYTES, helper, pointer
from eagle.backends.cpu.kernels.program import context_of, unpack
from eagle.core.pages import PAGE

_BLOCK_FIELDS = 9  # The context starts with this many integers. The cache's tensors follow them.
_TENSOR_FIELDS = 5  # Each of the cache's tensors is described by this many integers.


class Block(NamedTuple):
    """The mask and the page table of one forward pass, as arrays that a kernel can index."""

    tokens: int
    """The number of new tokens in each row."""
    scratch_slots: int
    """The number of scratch slots in each row, including the new tokens' slots."""
    lengths: Any
    """The length of each row's committed prefix: [rows]."""
    depths: Any
    """The depth in the tree of each scratch slot's node: [rows, scratch_slots]."""
    visible: Any
    """Whether each new token sees each scratch slot: [rows, tokens, scratch_slots]."""
    page_table: Any
    """The pages that hold each row's keys and values: [rows, pages]."""
    state_pages: Any
    """The page that holds each row's recurrent state, if the model has one: [rows]."""


class CacheTensor(NamedTuple):
    """A contiguous tensor of the cache, viewed as [axis0, axis1, axis2, entry_size].

    All the axes after the third are flattened into one *entry*. The length of axis 0 is not stored,
    because no address depends on it.
    """

    address: int
    axis1: int  # The length of axis 1.
    axis2: int  # The length of axis 2.
    entry_size: int  # How many numbers one entry holds.
    item_bytes: int  # One number takes 4 bytes in float32, and 2 in bfloat16.


def describe_block(
    lengths: Tensor,
    depths: Tensor,
    visible: Tensor,
    table: Tensor,
    states: Tensor,
    tensors: Sequence[Tensor],
) -> list[int]:
    """Return the context for `Program.run`, from the arrays of a `Block` and the cache's `tensors`.

    `table` is the block's `page_table`, and `states` is its `state_pages`.

    The context refers to tensors only by their addresses. So every tensor must be contiguous, and
    must outlive the run.
    """
    rows, tokens, scratch_slots = visible.shape
    sizes = [rows, tokens, scratch_slots, table.shape[1]]
    addresses = [tensor.data_ptr() for tensor in (lengths, depths, visible, table, states)]
    return sizes + addresses + describe_tensors(tensors)


def describe_tensors(tensors: Sequence[Tensor]) -> list[int]:
    """Return the fields of a `CacheTensor` for each of the tensors, in one flat list.

    They are its address, the lengths of its axes 1 and 2, the size of `tensor[i, j, k]`, and the
    bytes of one number.
    """
    fields = []
    for tensor in tensors:
        _, axis1_length, axis2_length, *_ = tensor.shape
        entry_size = tensor.stride(2)
        fields += [tensor.data_ptr(), axis1_length, axis2_length, entry_size, tensor.itemsize]
    return fields


@helper
def block_of(run: int) -> Block:
    """Read the block that `describe_block` put in a run's context."""
    rows, tokens, scratch_slots, pages, lengths, depths, visible, page_table, state_pages = unpack(
        context_of(run), _BLOCK_FIELDS
    )
    return Block(
        tokens,
        scratch_slots,
        numba.carray(pointer(lengths, np.int64), (rows,)),
        numba.carray(pointer(depths, np.int64), (rows, scratch_slots)),
        numba.carray(pointer(visible, np.uint8), (rows, tokens, scratch_slots)),
        numba.carray(pointer(page_table, np.int64), (rows, pages)),
        numba.carray(pointer(state_pages, np.int64), (rows,)),
    )


@helper
def cache_tensor_at(descriptions: int, index: int) -> CacheTensor:
    """Read the description of tensor number `index`.

    `descriptions` is the address of the integers that `describe_tensors` returned.
    """
    description = descriptions + index * _TENSOR_FIELDS * INT64_BYTES
    return CacheTensor(*unpack(description, _TENSOR_FIELDS))


@helper
def cache_tensor_of(run: int, index: int) -> CacheTensor:
    """Read one of the tensors that `describe_block` put in a run's context."""
    return cache_tensor_at(context_of(run) + _BLOCK_FIELDS * INT64_BYTES, index)


@helper
def entry_address(tensor: CacheTensor, i: int, j: int, k: int) -> int:
    """Return the address of `tensor[i, j, k]`."""
    entry = (i * tensor.axis1 + j) * tensor.axis2 + k
    return tensor.address + tensor.item_bytes * tensor.entry_size * entry


@helper
def scratch_slot_of(block: Block, token: int) -> int:
    """Return the scratch slot of one of a row's new tokens."""
    return block.scratch_slots - block.tokens + token


@helper
def position_of(block: Block, row: int, scratch_slot: int) -> int:
    """Return the position in the text that a scratch slot's node would have if it were accepted."""
    return block.lengths[row] + block.depths[row, scratch_slot]


@helper
def address_in_cache(
    block: Block, pages: CacheTensor, plane: int, row: int, head: int, slot: int
) -> int:
    """Return the address of the key or the value in one of a row's slots.

    `pages` is [pages, planes, heads, PAGE, head_dim]. A plane holds one layer's keys or its values.
    """
    page_start = entry_address(pages, block.page_table[row, slot // PAGE], plane, head)
    head_dim = pages.entry_size // PAGE
    return page_start + pages.item_bytes * head_dim * (slot % PAGE)
