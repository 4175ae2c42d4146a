"""Allocate memory for packed weights, in huge pages.

Huge pages spare the CPU most of its address translations while it streams the weights. A small
matrix would not fill a huge page, so small matrices share one large block of memory.
"""

import threading

import torch
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import CACHE_LINE_BYTES, rounded_up
from eagle.core.tensors import zeros_in_huge_pages

_SHARED_BLOCK_BYTES = 32 * 1024**2
_MAX_SHARING_BYTES = _SHARED_BLOCK_BYTES // 4  # A larger matrix gets a separate allocation.

_lock = threading.Lock()
_unused = zeros_in_huge_pages(0)  # This is the part of the shared block that is still free.


def allocate(size: int) -> Tensor:
    """Return at least `size` zero bytes that start at a cache line."""
    global _unused
    size = rounded_up(size, CACHE_LINE_BYTES)
    if size > _MAX_SHARING_BYTES:
        return zeros_in_huge_pages(size)

    # Inference mode is turned off, because a tensor made in that mode is read-only outside it, and
    # later callers share this block.
    with _lock, torch.inference_mode(False):
        if len(_unused) < size:
            _unused = zeros_in_huge_pages(_SHARED_BLOCK_BYTES)
        memory = _unused[:size]
        _unused = _unused[size:]
    return memory
