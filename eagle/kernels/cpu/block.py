"""What the steps of a forward pass know about its tokens' mask, and about the cache."""

from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from eagle.core.pages import PAGE
from eagle.kernels.cpu.compiler import helper, pointer
from eagle.kernels.cpu.program import context_of, unpack


class Block(NamedTuple):
    tokens: int  # In each row. They fill the last of its scratch slots.
    scratch: int
    lengths: Any  # [rows]
    depths: Any  # [rows, scratch]
    visible: Any  # [rows, tokens, scratch]
    table: Any  # [rows, pages]
    store: int  # The address of [pages, planes, kv_heads, PAGE, head_dim].
    planes: int
    kv_heads: int
    head_dim: int


def describe_block(
    lengths: Tensor, depths: Tensor, visible: Tensor, table: Tensor, store: Tensor
) -> list[int]:
    """Return the context for `Program.run`. The caller must keep these contiguous tensors."""
    addresses = (each.data_ptr() for each in (lengths, depths, visible, table, store))
    _, planes, kv_heads, _, head_dim = store.shape
    return [*visible.shape, table.shape[1], *addresses, planes, kv_heads, head_dim]


@helper
def block_of(run: int) -> Block:
    rows, tokens, scratch, pages, lengths, depths, visible, table, store, planes, heads, size = (
        unpack(context_of(run), 12)
    )
    return Block(
        tokens,
        scratch,
        numba.carray(pointer(lengths, np.int64), (rows,)),
        numba.carray(pointer(depths, np.int64), (rows, scratch)),
        numba.carray(pointer(visible, np.uint8), (rows, tokens, scratch)),
        numba.carray(pointer(table, np.int64), (rows, pages)),
        store,
        planes,
        heads,
        size,
    )


@helper
def position_of(block: Block, row: int, scratch_slot: int) -> int:
    return block.lengths[row] + block.depths[row, scratch_slot]


@helper
def cached_vector(block: Block, layer: int, part: int, row: int, head: int, slot: int) -> int:
    """Return the address of a key, which is part 0, or of a value."""
    plane = block.table[row, slot // PAGE] * block.planes + 2 * layer + part
    return block.store + 4 * block.head_dim * ((plane * block.kv_heads + head) * PAGE + slot % PAGE)
