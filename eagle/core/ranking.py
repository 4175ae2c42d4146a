"""Find the largest few scores of a vocabulary, faster than torch's `topk` and `argmax` do."""

import torch
from torch import Tensor

from eagle.core.tensors import take

_BLOCK_SIZE = 128


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the same values and indices as `scores.topk(count)`.

    `scores` is [..., vocab]. For the nodes of a draft tree, it is [rows, nodes, vocab].

    The vocabulary is cut into blocks. The `count` largest scores must lie in the `count` blocks
    with the largest maxima, so only those blocks are searched.
    """
    *leading_shape, vocab_size = scores.shape
    if scores.dim() == 3 and scores.shape[1] > 1 and scores.stride(1) == 0:
        # A stride of 0 means that all of a row's nodes share one distribution, so search it once.
        nodes = scores.shape[1]
        values, indices = largest(scores[:, :1], count)
        return values.repeat(1, nodes, 1), indices.repeat(1, nodes, 1)

    has_whole_blocks = vocab_size % _BLOCK_SIZE == 0
    skips_most_blocks = vocab_size >= 4 * count * _BLOCK_SIZE
    if not (has_whole_blocks and skips_most_blocks):
        return scores.topk(count)

    blocks = scores.reshape(-1, vocab_size // _BLOCK_SIZE, _BLOCK_SIZE)
    best_blocks = blocks.amax(2).topk(count, sorted=False).indices
    values, indices_in_best = take(blocks, best_blocks).flatten(1).topk(count)
    block_starts = take(best_blocks, indices_in_best // _BLOCK_SIZE) * _BLOCK_SIZE
    indices = block_starts + indices_in_best % _BLOCK_SIZE
    return values.view(*leading_shape, count), indices.view(*leading_shape, count)


def first_largest(scores: Tensor, *, may_read: bool) -> Tensor:
    """Return `scores.argmax(-1)`. A tie goes to the lowest index.

    `may_read` says whether the host may read the values of `scores`. If so, float32 scores on a CPU
    go through NumPy, whose `argmax` is faster than torch's.
    """
    if may_read and scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.max(-1).indices
