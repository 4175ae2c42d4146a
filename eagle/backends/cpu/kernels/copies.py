"""Compiled steps that only move numbers."""

from eagle.backends.cpu.kernels.block import block_of, cached_vector, position_of, tensor_of
from eagle.backends.cpu.kernels.compiler import copy_floats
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
def keep(run: int, arguments: int, share: int) -> None:
    """Copy the first columns of a buffer to another."""
    source, target, width = unpack(arguments, 3)
    for token in share_of(run, share, token_count(run)):
        copy_floats(address_of(run, source, token), address_of(run, target, token), width)


@lazy_step
def positions(run: int, arguments: int, share: int) -> None:
    (target,), block = unpack(arguments, 1), block_of(run)
    for token in share_of(run, share, token_count(run)):
        slot = block.scratch - block.tokens + token % block.tokens
        row_of(run, target, token, 1)[0] = position_of(block, token // block.tokens, slot)


@lazy_step
def store(run: int, arguments: int, share: int) -> None:
    """Put the keys and values in the cache. In `source`, they follow `heads` queries."""
    source, tensor, plane, heads = unpack(arguments, 4)
    block, pages = block_of(run), tensor_of(run, tensor)
    size = pages.size // PAGE
    for token in share_of(run, share, token_count(run)):
        row = token // block.tokens
        slot = block.lengths[row] + block.scratch - block.tokens + token % block.tokens
        for vector in range(2 * pages.third):
            part, head = divmod(vector, pages.third)
            own = address_of(run, source, token) + 4 * size * (heads + vector)
            copy_floats(own, cached_vector(block, pages, plane + part, row, head, slot), size)
