"""Find the largest few scores of a vocabulary, faster than torch's `topk` and `max` do."""

import torch
from torch import Tensor

from eagle.core.tensors import take

_BLOCK = 128


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(count)`. Only the `count` blocks with the largest maxima are searched."""
    *front, size = scores.shape
    if len(front) == 2 and front[1] > 1 and scores.stride(1) == 0:  # All nodes share one guess.
        values, places = largest(scores[:, :1], count)
        return values.repeat(1, front[1], 1), places.repeat(1, front[1], 1)
    if size % _BLOCK or size < 4 * count * _BLOCK:
        return scores.topk(count)
    blocks = scores.reshape(-1, size // _BLOCK, _BLOCK)
    chosen = blocks.amax(2).topk(count, sorted=False).indices
    values, places = take(blocks, chosen).flatten(1).topk(count)
    places = take(chosen, places // _BLOCK) * _BLOCK + places % _BLOCK
    return values.view(*front, count), places.view(*front, count)


def first_largest(scores: Tensor, *, may_read: bool) -> Tensor:
    """Return `scores.argmax(-1)`. NumPy's version is vectorized, and breaks ties the same way."""
    if may_read and scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.max(-1).indices
