"""Unroll a head over a batch, and keep the readouts that a loss or a measurement reads."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.heads.base import Head
from eagle.nn.packing import Packing
from eagle.nn.sdpa import without_cudnn
from eagle.train.chunked_loss import score_labels
from eagle.train.data.batches import TrainingBatch
from eagle.train.teacher import Teacher


class Drafts(NamedTuple):
    """They cover the n columns of a batch that some draft with a weight has reached."""

    readouts: Tensor  # [levels, n, width]
    columns: Tensor  # [n]
    weights: Tensor  # [levels, n]
    active: Tensor | None  # [levels, n] If few weights are above 0, this marks them, on the CPU.

    def by_start(self, values: Tensor, length: int) -> Tensor:
        """Move `values` [levels, n] to the columns [levels, length] at which their drafts began."""
        everywhere = values.new_zeros(len(values), length).index_copy(1, self.columns, values)
        return torch.stack([row.roll(-level) for level, row in enumerate(everywhere)])

    def by_column(self, values: Tensor) -> Tensor:
        """Undo `by_start`."""
        return torch.stack([row.roll(level) for level, row in enumerate(values)])[:, self.columns]


@dataclass(frozen=True)
class Unroller:
    """It holds the frozen parts of the target that a head is trained between."""

    embeddings: Tensor  # [vocab, hidden]
    teacher: Teacher  # It covers the draft vocabulary.
    ids: Tensor  # The target id of each draft id.
    packing: Packing  # It says how to attend. Each batch gives it its own lengths.

    def drafts(self, head: Head, batch: TrainingBatch, levels: int) -> Drafts:
        packing, tokens = replace(self.packing, lengths=batch.lengths), batch.next_tokens
        dtype, starts = next(head.parameters()).dtype, batch.starts
        if starts is None:  # These are the drafts that reach a column with a weight.
            starts = F.pad(batch.weights > 0, (0, levels - 1)).unfold(0, levels, 1).any(1).float()
        reached = packing.positions >= torch.arange(levels)[:, None]
        weights = batch.weights * reached * torch.stack([starts.roll(n) for n in range(levels)])
        # A batch without any weight must still give every parameter a gradient.
        is_first = torch.arange(len(starts)) == 0
        counted = (weights.any(0) | (is_first & ~weights.any())).nonzero()[:, 0]
        columns, weights = counted.to(tokens.device, non_blocking=True), weights[:, counted]
        begins, read = (starts > 0) | (is_first & ~starts.any()), self.embeddings[tokens].to(dtype)
        with without_cudnn():
            unrolled = head.unroll_from(
                begins[None], tokens, read, batch.features.to(dtype), levels, packing
            )
            readouts = torch.stack([level[0, columns] for level in unrolled])
        active = None if batch.starts is None else weights > 0
        return Drafts(readouts, columns, weights.to(tokens.device, non_blocking=True), active)

    def output_weights(self, head: Head, batch: TrainingBatch) -> Tensor:
        """Return the matrices [1 or levels, vocab, width] that turn readouts into logits."""
        chosen = slice(None) if batch.vocabulary is None else batch.vocabulary
        own = [layer.weight[chosen] for layer in head.output_layers()]
        own = own or [self.teacher.weight[chosen].to(next(head.parameters()).dtype)]
        lm_heads, bias = torch.stack(own) if len(own) > 1 else own[0][None], head.bias_weight()
        if bias is None:
            return lm_heads
        return torch.cat([lm_heads, bias[chosen].expand(len(lm_heads), -1, -1)], 2)

    def score(
        self, drafts: Drafts, lm_heads: Tensor, batch: TrainingBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the draft probability of the text's own token, and whether that is the best."""
        ids = self.ids if batch.vocabulary is None else self.ids[batch.vocabulary]
        labels = batch.labels[0, drafts.columns]
        places = torch.searchsorted(ids, labels).clamp(max=len(ids) - 1)
        places = places.where(ids[places] == labels, -1)
        return score_labels(drafts.readouts, lm_heads, places, drafts.active)
