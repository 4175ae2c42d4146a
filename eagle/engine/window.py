"""Keep the text that a head reads within the length that the head was trained on.

In a longer text a head meets distances between tokens that it has never seen, and fewer of its
drafts are accepted. So the head is given only the text's first few tokens, which serve as attention
sinks, and the text's end. Once the head has read more than `Window.max_tokens` tokens, it is
restarted on a freshly shortened text.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed

_SINK_TOKENS = 4


class Window(NamedTuple):
    """A limit on the number of tokens of a text that one head reads."""

    drafter: str
    """The name of the head that this window applies to."""
    max_tokens: int
    """Once the head has read more tokens than this, it is restarted on a shortened text."""

    def skipped(self, length: int) -> int:
        """Return how many tokens to leave out of the middle when the head starts on a text."""
        if length < self.max_tokens:
            return 0
        # Keeping only an eighth of the window leaves room for many rounds before the next restart.
        kept_at_end = self.max_tokens // 8
        return length - _SINK_TOKENS - kept_at_end


def without_middle(prompt: Committed, skipped: Sequence[int]) -> Committed:
    """Remove `skipped[row]` tokens from each row, starting after the first `_SINK_TOKENS`."""

    def cut(values: Tensor) -> Tensor:
        rows = []
        for row, gap, count in zip(values, skipped, prompt.counts, strict=True):
            text = row[:count]
            rows.append(torch.cat([text[:_SINK_TOKENS], text[_SINK_TOKENS + gap :]]))
        return pad_sequence(rows, batch_first=True)

    counts = [count - gap for count, gap in zip(prompt.counts, skipped, strict=True)]
    # A row that loses tokens cannot start from a state that was saved for the uncut text.
    shared = [None if gap else saved for saved, gap in zip(prompt.shared, skipped, strict=False)]
    # `cut` is applied to every tensor that has an entry for each token, such as the features.
    shortened = prompt.map_token_tensors(counts, cut)
    return replace(shortened, shared=shared)
