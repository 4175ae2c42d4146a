"""Memory for packed weights. Small matrices share a block, so that they get huge pages too."""

import threading

import torch
from torch import Tensor

from eagle.core.tensors import zeros_in_huge_pages

_BLOCK = 32 * 1024**2
_lock = threading.Lock()
_rest = zeros_in_huge_pages(0)


def allocate(size: int) -> Tensor:
    """Return at least `size` bytes that start at a cache line."""
    global _rest
    size += -size % 64
    if size > _BLOCK // 4:
        return zeros_in_huge_pages(size)
    with _lock, torch.inference_mode(False):  # A later caller may write to the block in any mode.
        if len(_rest) < size:
            _rest = zeros_in_huge_pages(_BLOCK)
        taken, _rest = _rest[:size], _rest[size:]
    return taken
