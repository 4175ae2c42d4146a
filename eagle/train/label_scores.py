"""Score drafts against their labels, which are the tokens that the text really continues with.

The scores are used for the loss weights of `--level-weights d-pace`, and for held-out acceptance.
A column is one token's position in the batch. `drafts.py` describes the layout [levels, columns].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.ranking import first_largest
from eagle.heads.base import of_level
from eagle.train.chunks import active_entries, column_chunks
from eagle.train.data.batches import NO_LABEL
from eagle.train.drafts import Drafts


class LabelScores(NamedTuple):
    """How well the head predicts each label. Both tensors are [levels, columns]."""

    probability: Tensor
    """The probability that the head gives to the label."""
    is_best: Tensor
    """1 where the label is the head's most likely token, and 0 elsewhere."""


@torch.no_grad()
def score_labels(drafts: Drafts, output_matrices: Tensor, labels: Tensor) -> LabelScores:
    """Score `drafts` against `labels` [columns], which are indices into the logits.

    A column whose label is `NO_LABEL` scores 0.
    """
    probability, is_best = drafts.weights.new_zeros(2, *drafts.weights.shape)

    for chunk in column_chunks(drafts, vocab_size=output_matrices.shape[1]):
        # `active` selects the chunk's columns that need logits. It may skip those with no weight.
        for level, active in active_entries(drafts, chunk):
            readouts = drafts.readouts[level, chunk][active]
            logits = F.linear(readouts, of_level(output_matrices, level)).float()
            active_labels = labels[chunk][active]

            # This is an argmax. `may_read` allows the host to read the logits' values, so that on a
            # CPU it can use NumPy's faster argmax.
            best_tokens = first_largest(logits, may_read=True)
            is_best[level, chunk][active] = (best_tokens == active_labels).float()

            # `gather` cannot take NO_LABEL, so token 0 is read in its place and then masked.
            indices = active_labels.clamp(min=0)[:, None]
            gathered = logits.softmax(-1).gather(1, indices)[:, 0]
            probability[level, chunk][active] = gathered * (active_labels != NO_LABEL)

    return LabelScores(probability, is_best)
