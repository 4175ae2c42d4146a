"""Take the images out of a prompt, for a drafter that reads only its text.

The drafter gets the text before an image and the text after it as if they were neighbours. A head
still learns of the image, because the target's features of the later tokens depend on it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed, Shared
from eagle.text.prompt_images import Images, text_positions


def without_images(prompt: Committed, images: Sequence[Images]) -> Committed:
    """Remove the positions of each row's `images` from `prompt`."""
    kept_positions = [
        text_positions(count, row_images)
        for count, row_images in zip(prompt.counts, images, strict=True)
    ]

    def select(values: Tensor) -> Tensor:
        rows = [row[positions] for row, positions in zip(values, kept_positions, strict=True)]
        return pad_sequence(rows, batch_first=True)

    counts = [len(positions) for positions in kept_positions]
    text = prompt.map_token_tensors(counts, select)

    # The token before an image is now followed by the token after that image.
    next_tokens = torch.roll(text.tokens, shifts=-1, dims=1)
    for row, count in enumerate(counts):
        root = prompt.next_tokens[row, prompt.counts[row] - 1]
        next_tokens[row, count - 1] = root

    shared = list(map(_shared_text, prompt.shared, images))
    return replace(text, next_tokens=next_tokens, shared=shared)


def _shared_text(shared: Shared | None, images: Images) -> Shared | None:
    """Count how much of a saved state a drafter may reuse, in positions that are not images."""
    if shared is None:
        return None
    # A drafter's state at a position also depends on the next token. So `Shared.length` is one less
    # than the number of tokens that the two texts have in common, before and after this change.
    common_length = len(text_positions(shared.length + 1, images))
    return Shared(shared.saved, common_length - 1) if common_length else None
