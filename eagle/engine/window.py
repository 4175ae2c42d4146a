"""Keep what a head reads within the length that it was trained on.

A head that reads a longer text meets distances that it has never seen, and accepts less. So it is
given only the text's first few tokens, which its attention leans on, and the text's end.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed

_FIRST = 4


class Window(NamedTuple):
    drafter: str
    most: int  # When the head has read more tokens than this, it starts again.

    def skipped(self, length: int) -> int:
        """Return how many tokens are left out of a text that the head starts on."""
        return length - _FIRST - self.most // 8 if length >= self.most else 0


def without_middle(prompt: Committed, skipped: Sequence[int]) -> Committed:
    def rest(values: Tensor) -> Tensor:
        rows = zip(values, skipped, prompt.counts, strict=True)
        kept = [torch.cat([row[:n][:_FIRST], row[_FIRST + gap : n]]) for row, gap, n in rows]
        return pad_sequence(kept, batch_first=True)

    counts = [count - gap for count, gap in zip(prompt.counts, skipped, strict=True)]
    shared = [None if gap else each for each, gap in zip(prompt.shared, skipped, strict=False)]
    return replace(prompt.with_columns(counts, rest), shared=shared)
