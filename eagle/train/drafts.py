"""Let a head draft several levels over a training batch, and lay the results out for the loss.

A batch is one long sequence of conversations, and a column is one token's position in it. Every
loss and measurement uses the layout [levels, columns]. Entry [k, t] is level k of the draft that
began at column t - k, so that draft has now reached column t.

    column    0   1   2   3   4
    level 0   a   b   c   d   e        Each letter is one draft, so a draft is a diagonal.
    level 1   .   a   b   c   d        All levels of one column predict the same token, so they
    level 2   .   .   a   b   c        share the target's distribution there.

An entry's weight is its share of the loss. Columns in which every weight is 0, such as a prompt's,
are dropped. In a shape, `columns` counts the columns that remain, and `length` counts all of them.

A draft normally begins at every column. Some heads draft only from anchors, which are a few columns
chosen at random.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.heads.base import Head
from eagle.models.loaded import Models
from eagle.nn.packing import Packing
from eagle.nn.sdpa import without_cudnn
from eagle.train.data.batches import NO_LABEL, TrainingBatch
from eagle.train.teacher import Teacher


@dataclass(frozen=True)
class Drafts:
    """A head's drafts at those columns of a batch that count towards the loss."""

    readouts: Tensor
    """The head's output, which an output layer turns into logits: [levels, columns, width]."""
    weights: Tensor
    """Each entry's share of the step's loss, or 0 where no draft counts: [levels, columns]."""
    columns: Tensor
    """The batch's index of each column that was not dropped, in ascending order: [columns]."""
    batch_length: int
    """The number of the batch's columns, including the dropped columns."""
    active: Tensor | None = None
    """A mask of the entries that have a weight, on the CPU: [levels, columns].

    It is set only if drafts begin at a few anchors. Most entries then have no weight, and the loss
    computes no logits for them.
    """

    def accepted_length_from(self, chances: Tensor) -> Tensor:
        """Return how many tokens each entry and the later levels of its draft are expected to add.

        `chances` [levels, columns] is the probability that an entry is accepted, given that the
        earlier levels of its draft were. The result is not conditional on reaching the entry:

            level k gets  sum over m >= k of  product over j <= m of  chances[j]

        An entry whose weight is 0 is skipped: it adds nothing, and the draft goes on after it.
        """
        has_weight = self.weights > 0
        chances = chances.where(has_weight, 1)
        chance_so_far = self.along_each_draft(_product_so_far, chances, neutral_value=1)
        return self.along_each_draft(_sum_to_the_end, chance_so_far * has_weight, neutral_value=0)

    def along_each_draft(
        self, scan: Callable[[Tensor], Tensor], values: Tensor, neutral_value: float
    ) -> Tensor:
        """Apply a cumulative `scan` along each draft's diagonal of `values` [levels, columns].

        `scan` takes and returns a tensor [levels, drafts]. It sees `neutral_value` wherever a draft
        crosses a dropped column.
        """
        levels = len(values)
        width = self.batch_length + levels - 1  # The last drafts run past the end of the batch.
        all_columns = values.new_full((levels, width), neutral_value)
        all_columns.index_copy_(1, self.columns, values)

        # At level k, the draft that began at column t has reached column t + k.
        starts = torch.arange(self.batch_length, device=values.device)
        reached_columns = starts + torch.arange(levels, device=values.device)[:, None]
        scanned = scan(all_columns.gather(1, reached_columns))
        return all_columns.scatter(1, reached_columns, scanned)[:, self.columns]


class DraftsWithTargets(NamedTuple):
    """A head's drafts, and what the target made of the tokens that they have read."""

    drafts: Drafts
    tokens: Tensor
    """The token that the drafts read last at each column: [columns]."""
    target_features: Tensor
    """The target's last hidden state at each of `tokens`: [columns, hidden]."""
    is_rejected: Tensor | None = None
    """For on-policy drafts, the entries whose token the target rejects: [levels, columns]."""

    @staticmethod
    def along_the_text(drafts: Drafts, batch: TrainingBatch) -> "DraftsWithTargets":
        """Add the targets to drafts that have read the text's own tokens."""
        tokens = batch.next_tokens[0, drafts.columns]  # A batch is packed into a single row.
        return DraftsWithTargets(drafts, tokens, batch.next_features[0, drafts.columns])


@dataclass(frozen=True)
class Unroller:
    """Runs a head between the frozen parts of its target: the embeddings and the output layer."""

    embeddings: Tensor
    """The target's embedding table: [vocab, hidden]."""
    teacher: Teacher
    """The target's output layer, restricted to the draft vocabulary."""
    draft_vocabulary: Tensor
    """The target's id of each token that the head can draft, in ascending order."""
    packing: Packing
    """The attention settings for conversations laid end to end. Each batch fills in `lengths`."""

    @staticmethod
    def of(
        models: Models, draft_vocabulary: Tensor, device: torch.device, packing: Packing
    ) -> "Unroller":
        """Make an unroller on `device` from the weights of a loaded target."""
        teacher = Teacher.of(models).restricted_to(draft_vocabulary).to(device)
        embeddings = models.embeddings().to(device)
        return Unroller(embeddings, teacher, draft_vocabulary.to(device), packing)

    def drafts(
        self,
        head: Head,
        batch: TrainingBatch,
        levels: int,
        unroll: Callable[..., Iterator[Tensor]] | None = None,
    ) -> Drafts:
        """Let `head` draft `levels` levels from each column of `batch` at which a draft begins.

        If `unroll` is given, it is called in place of `head.unroll_from`.
        """
        if unroll is None:
            unroll = head.unroll_from
        device = batch.next_tokens.device
        dtype = next(head.parameters()).dtype
        packing = replace(self.packing, lengths=batch.lengths)

        # The loss weights are computed on the CPU, so that choosing `columns` need not wait for a
        # GPU. At least one column is always kept, so that every parameter gets a gradient.
        draft_weights = _draft_weights(batch, levels)
        weights = _entry_weights(batch, draft_weights, packing.positions, levels)
        columns = _with_at_least_one_true(weights.any(0)).nonzero()[:, 0]
        weights = weights[:, columns]
        columns = columns.to(device, non_blocking=True)

        starts = _with_at_least_one_true(draft_weights > 0)
        embeddings = self.embeddings[batch.next_tokens].to(dtype)
        features = batch.features.to(dtype)
        with without_cudnn():
            level_readouts = unroll(
                starts[None], batch.next_tokens, embeddings, features, levels, packing
            )
            readouts = torch.stack([readout[0, columns] for readout in level_readouts])

        return Drafts(
            readouts=readouts,
            weights=weights.to(device, non_blocking=True),
            columns=columns,
            batch_length=len(batch.loss_weights),
            # With anchors, few entries have a weight. This mask lets the loss skip the others.
            active=None if batch.anchor_weights is None else weights > 0,
        )

    def output_matrices(self, head: Head, batch: TrainingBatch) -> Tensor:
        """Return the matrices that turn the head's outputs into logits over the batch's vocabulary.

        The batch's vocabulary is the subset of the draft vocabulary that this step's loss covers.
        The result is [1, vocab, width], or [levels, vocab, width] if each level has its own matrix.
        """
        rows = batch.vocabulary_rows
        layer_weights = [layer.weight[rows] for layer in head.output_layers()]
        if not layer_weights:  # The head uses the target's output layer.
            dtype = next(head.parameters()).dtype
            layer_weights = [self.teacher.weight[rows].to(dtype)]
        # A single matrix is only viewed with a new axis, because `stack` would copy it.
        is_shared = len(layer_weights) == 1
        matrices = layer_weights[0][None] if is_shared else torch.stack(layer_weights)

        bias_matrix = head.bias_weight()
        if bias_matrix is None:
            return matrices
        # The head's logit bias is `bias_matrix` times the last channels of its output. With the two
        # matrices side by side, one matrix product gives the logits plus that bias.
        bias_matrices = bias_matrix[rows].expand(len(matrices), -1, -1)
        return torch.cat([matrices, bias_matrices], 2)

    def teacher_for(self, batch: TrainingBatch) -> Teacher:
        """Return the target's output layer, restricted to the tokens that the loss covers."""
        return self.teacher.restricted_to(batch.vocabulary_rows)

    def labels_of(self, drafts: Drafts, batch: TrainingBatch) -> Tensor:
        """Return the token that each column should predict, as an index into the logits: [columns].

        To save time, a batch's logits may cover only a subset of the draft vocabulary, which
        `batch.vocabulary_rows` selects. A token outside that subset becomes `NO_LABEL`.
        """
        # This is the target's id for each logit. The ids ascend, as `searchsorted` requires.
        target_ids = self.draft_vocabulary[batch.vocabulary_rows]
        tokens = batch.labels[0, drafts.columns]
        indices = torch.searchsorted(target_ids, tokens).clamp(max=len(target_ids) - 1)
        return indices.where(target_ids[indices] == tokens, NO_LABEL)


def _draft_weights(batch: TrainingBatch, levels: int) -> Tensor:
    """Return the weight of the draft that begins at each column, or 0 if none begins: [length]."""
    if batch.anchor_weights is not None:
        return batch.anchor_weights
    # Without anchors, a draft is needed if any of its levels reaches a column that has a weight.
    has_weight = F.pad(batch.loss_weights > 0, (0, levels - 1))
    reached_columns = has_weight.unfold(0, levels, 1)  # [length, levels]
    return reached_columns.any(1).float()


def _entry_weights(
    batch: TrainingBatch, draft_weights: Tensor, positions: Tensor, levels: int
) -> Tensor:
    """Return each entry's weight, as its column's weight times its draft's: [levels, length].

    `positions` [length] gives each column's position in its own conversation.
    """
    # Level k has no draft at a conversation's first k columns, because that draft would have begun
    # in the conversation before. This mask also removes what `roll` wraps around.
    has_draft = positions >= torch.arange(levels)[:, None]
    draft_of_entry = torch.stack([draft_weights.roll(level) for level in range(levels)])
    return batch.loss_weights * has_draft * draft_of_entry


def _with_at_least_one_true(mask: Tensor) -> Tensor:
    """Return `mask` [length], with its first column set if no column is.

    Even a batch whose weights are all 0 must give every parameter a gradient, because the other
    ranks' batches do.
    """
    if mask.any():
        return mask
    return torch.arange(len(mask)) == 0


def _product_so_far(values: Tensor) -> Tensor:
    return values.cumprod(0)


def _sum_to_the_end(values: Tensor) -> Tensor:
    return values.flip(0).cumsum(0).flip(0)
