"""Walk over drafts a few columns at a time, so that the logits of a whole batch never exist.

A *column* is a token's position in the batch. With a vocabulary of 128,000 tokens and 2,048
columns, one level's logits would take a gigabyte.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.train.drafts import Drafts

# A chunk holds this many logits. Small chunks save memory on a CPU, but would leave a GPU waiting.
SMALL_CHUNK_LOGITS = 2**21
LARGE_CHUNK_LOGITS = 2**23


def column_chunks(drafts: Drafts, vocab_size: int) -> list[slice]:
    """Divide the columns of `drafts` into chunks whose logits take a bounded amount of memory.

    The chunks are about equal, because a short last one would make its matrix products slow.
    """
    hardware = hardware_of(drafts.readouts.device)
    max_logits = SMALL_CHUNK_LOGITS if hardware.prefers_small_tensors else LARGE_CHUNK_LOGITS
    max_columns = max(1, max_logits // vocab_size)
    num_columns = len(drafts.columns)
    num_chunks = math.ceil(num_columns / max_columns)
    starts = [num_columns * number // num_chunks for number in range(num_chunks)]
    return [slice(start, end) for start, end in pairwise([*starts, num_columns])]


def active_entries(drafts: Drafts, chunk: slice) -> Iterator[tuple[int, Tensor | slice]]:
    """Yield (level, index) for each level that needs logits at some columns of `chunk`.

    The index selects those columns, and counts from the start of the chunk.
    """
    for level in range(len(drafts.readouts)):
        if drafts.active is None:
            yield level, slice(None)
            continue
        columns = drafts.active[level, chunk].nonzero()[:, 0]
        if len(columns):
            yield level, columns.to(drafts.readouts.device, non_blocking=True)
