"""What the steps of a forward pass know about its tokens' mask, and about the cache."""

from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from eagle.kernels.cpu.compiler import helper, pointer
from eagle.kernels.cpu.program import context_of, unpack


class Block(NamedTuple):
    tokens: int  # In each row. They fill the last of its scratch slots.
    scratch: int
    lengths: Any  # [rows]
    depths: Any  # [rows, scratch]
    visible: Any  # [rows, tokens, scratch]
    store: int  # The address of [layers, 2, stored_rows, kv_heads, capacity, head_dim].
    stored_rows: int
    kv_heads: int
    capacity: int
    head_dim: int


def describe_block(lengths: Tensor, depths: Tensor, visible: Tensor, store: Tensor) -> list[int]:
    """Return the context for `Program.run`. The caller must keep these contiguous tensors."""
    addresses = (each.data_ptr() for each in (lengths, depths, visible, store))
    return [*visible.shape, *addresses, *store.shape[2:]]


@helper
def block_of(run: int) -> Block:
    (
        rows,
        tokens,
        scratch,
        lengths,
        depths,
        visible,
        store,
        stored_rows,
        kv_heads,
        capacity,
        size,
    ) = unpack(context_of(run), 11)
    return Block(
        tokens,
        scratch,
        numba.carray(pointer(lengths, np.int64), (rows,)),
        numba.carray(pointer(depths, np.int64), (rows, scratch)),
        numba.carray(pointer(visible, np.uint8), (rows, tokens, scratch)),
        store,
        stored_rows,
        kv_heads,
        capacity,
        size,
    )


@helper
def position_of(block: Block, row: int, scratch_slot: int) -> int:
    return block.lengths[row] + block.depths[row, scratch_slot]


@helper
def cached_vector(block: Block, layer: int, part: int, row: int, head: int, slot: int) -> int:
    """Return the address of a key, which is part 0, or of a value."""
    vectors = (
        ((2 * layer + part) * block.stored_rows + row) * block.kv_heads + head
    ) * block.capacity
    return block.store + 4 * block.head_dim * (vectors + slot)
