"""Compiled steps that only move numbers.

`program.py` explains the three arguments of every compiled step: `run`, `arguments` and `share`.
`block_of(run)` returns the forward pass's *block*: its tree mask, its page table, and the number of
new tokens in each row of the batch.
"""

import numpy as np

from eagle.backends.cpu.kernels.block import (
    address_in_cache,
    block_of,
    cache_tensor_of,
    position_of,
    scratch_slot_of,
)
from eagle.backends.cpu.kernels.compiler import FLOAT_BYTES, copy_floats, helper, pointer
from eagle.backends.cpu.kernels.program import (
    address_of,
    lazy_step,
    row_of,
    share_of,
    token_count,
    unpack,
)
from eagle.core.pages import PAGE


@lazy_step
def copy_rows(run: int, arguments: int, share: int) -> None:
    """Copy the first `width` numbers of each token from the buffer `source` to `target`."""
    source, target, width = unpack(arguments, 3)
    for token in share_of(run, share, token_count(run)):
        copy_floats(address_of(run, source, token), address_of(run, target, token), width)


@lazy_step
def write_positions(run: int, arguments: int, share: int) -> None:
    """Write each token's position in its text to the buffer `target`, as a float."""
    (target,) = unpack(arguments, 1)
    block = block_of(run)
    for flat_token in share_of(run, share, token_count(run)):
        scratch_slot = scratch_slot_of(block, flat_token % block.tokens)
        batch_row = flat_token // block.tokens
        # The token's part of `target` is an array of length 1.
        row_of(run, target, flat_token, 1)[0] = position_of(block, batch_row, scratch_slot)


@lazy_step
def store_keys_and_values(run: int, arguments: int, share: int) -> None:
    """Copy each token's keys and values into its scratch slot in the cache.

    A token's row of the buffer `source` holds its queries, then its keys, then its values.

    The cache's tensor is [pages, planes, kv_heads, PAGE, head_dim], where a plane holds one layer's
    keys or its values. The keys go to `key_plane`, and the values to the plane after it.
    """
    source, tensor_index, key_plane, query_heads = unpack(arguments, 4)
    block = block_of(run)
    pages = cache_tensor_of(run, tensor_index)
    kv_heads = pages.axis2
    head_dim = pages.entry_size // PAGE  # An entry is the last two axes, [PAGE, head_dim].

    for flat_token in share_of(run, share, token_count(run)):
        batch_row = flat_token // block.tokens
        slot = block.lengths[batch_row] + scratch_slot_of(block, flat_token % block.tokens)
        for vector in range(2 * kv_heads):
            plane_offset, head = divmod(vector, kv_heads)  # The offset is 0 for keys, 1 for values.
            offset = FLOAT_BYTES * head_dim * (query_heads + vector)
            new_vector = address_of(run, source, flat_token) + offset
            in_cache = address_in_cache(
                block, pages, key_plane + plane_offset, batch_row, head, slot
            )
            if pages.item_bytes == FLOAT_BYTES:
                copy_floats(new_vector, in_cache, head_dim)
            else:
                _round_to_bfloat16(new_vector, in_cache, head_dim)


@helper
def _round_to_bfloat16(source: int, target: int, count: int) -> None:
    """Round `count` floats to the nearest bfloat16, as torch does: a tie goes to the even one."""
    source_bits = pointer(source, np.uint32)
    target_bits = pointer(target, np.uint16)
    for i in range(count):
        # A bfloat16 is the high half of a float32. The addition carries into that half if the low
        # half is above its midpoint, or if it is at the midpoint and the high half is odd.
        bits = source_bits[i]
        is_odd = (bits >> 16) & 1
        target_bits[i] = (bits + 0x7FFF + is_odd) >> 16
