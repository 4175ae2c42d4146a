"""On-policy distillation: train a head on its own drafts, as the target scores them.

Ordinary training feeds every level of a draft the text's real token. So the head never sees what
follows one of its own mistakes. With `--on-policy`, a step works as decoding does:

1. The rounds that a chain of drafts would take on the text are worked out. A round begins where
   the draft before it ended, which is usually at a rejection.
2. From the start of each round, the head drafts again. Each level reads the token that the head
   ranked first at the level above.
3. The target runs the drafted tokens that leave the text, and so gives its distribution after each.

A token is accepted if it is the text's, and is trained with `--loss`. The first rejected token and
those after it are trained with the reverse KL divergence. It penalizes most the tokens that the
head favours and the target does not. The idea is Draft-OPD's (arXiv 2605.29343).

`drafts.py` describes columns, entries and the layout [levels, columns].
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.ranking import first_largest
from eagle.core.target import Decoder
from eagle.errors import require
from eagle.heads.base import Head, LevelInputs, PackedHead, of_level
from eagle.nn.packing import Causal
from eagle.train.branches import Branch, states_of_branches
from eagle.train.chain_replay import accepted_lengths
from eagle.train.data.batches import TrainingBatch
from eagle.train.drafts import Drafts, DraftsWithTargets, Unroller


def check_head_can_train_on_policy(head: Head, name: str) -> None:
    """Refuse a head whose training pass can only follow the tokens of a text."""
    require(
        head.can_unroll_along,
        f"--on-policy cannot train --head {name}, because its own unroll() or unroll_from() reads "
        "only the text's tokens; derive it from StepHead or an EAGLE head, and override neither",
    )


@dataclass(frozen=True)
class OnPolicy:
    """Makes the drafts of an on-policy training step."""

    target: Decoder
    max_rounds: int
    """The most rounds of one conversation that are trained on. They are spread evenly over it."""

    def with_rounds_as_anchors(
        self, unroller: Unroller, head: Head, batch: TrainingBatch, levels: int
    ) -> TrainingBatch:
        """Return `batch`, with drafts beginning only at the columns where rounds would begin."""
        accepted = accepted_lengths(unroller, head, batch, levels)
        return replace(batch, anchor_weights=self._round_weights(batch, accepted))

    def drafts(
        self, unroller: Unroller, head: Head, batch: TrainingBatch, levels: int
    ) -> DraftsWithTargets:
        """Let `head` draft from the batch's anchors, and let the target score the drafts."""
        own_path = _OwnPath(unroller, cast(PackedHead, head), batch)
        drafts = unroller.drafts(head, batch, levels, own_path.unroll)

        # Two drafts that cross one column may have read other tokens on the way, so they no longer
        # share the target's distribution there. Each entry therefore gets a column of its own.
        drafts = _with_a_column_for_each_entry(drafts)
        assert drafts.active is not None
        entry_levels = drafts.active.long().argmax(0)
        entry_starts = drafts.columns.cpu() - entry_levels
        draft_of_entry = torch.searchsorted(own_path.starts, entry_starts)

        drafted = torch.stack(own_path.drafted, 1).cpu()  # [drafts, levels]
        num_accepted = _count_accepted(drafted, own_path.starts, batch)
        is_rejected = entry_levels >= num_accepted[draft_of_entry]

        # An entry's input is still the text's token unless a level above it was rejected.
        tokens = batch.next_tokens[0, drafts.columns]
        features = batch.next_features[0, drafts.columns]
        has_left_text = entry_levels > num_accepted[draft_of_entry]
        if has_left_text.any():
            left_drafts = draft_of_entry[has_left_text]
            parent_levels = entry_levels[has_left_text] - 1
            states = self._states_off_the_text(batch, own_path.starts, drafted, num_accepted)
            tokens[has_left_text] = drafted[left_drafts, parent_levels].to(tokens)
            features[has_left_text] = states[left_drafts, parent_levels].to(features)
        return DraftsWithTargets(drafts, tokens, features, is_rejected.expand(levels, -1))

    def _round_weights(self, batch: TrainingBatch, accepted: Tensor) -> Tensor:
        """Return a factor [length] that is 0 except at the columns where rounds begin.

        `accepted` [length] counts the tokens that the draft from each column gets right. A
        conversation's rounds together weigh as much as all its columns would.
        """
        weights_by_text = []
        texts = zip(
            batch.loss_weights.split(list(batch.lengths)),
            accepted.split(list(batch.lengths)),
            strict=True,
        )
        for loss_weights, accepted_from in texts:
            trained_columns = loss_weights.nonzero()[:, 0].tolist()
            starts = _round_starts(trained_columns, accepted_from.tolist())
            num_kept = min(len(starts), self.max_rounds)
            kept_starts = [starts[index * len(starts) // num_kept] for index in range(num_kept)]

            weights = torch.zeros_like(loss_weights)
            if kept_starts:
                weights[kept_starts] = len(trained_columns) / num_kept
            weights_by_text.append(weights)
        return torch.cat(weights_by_text)

    def _states_off_the_text(
        self, batch: TrainingBatch, starts: Tensor, drafted: Tensor, num_accepted: Tensor
    ) -> Tensor:
        """Return the target's last hidden state at each rejected token: [drafts, levels, hidden].

        The result is 0 at accepted tokens, and at the last level, whose token no level reads.
        """
        num_drafts, levels = drafted.shape
        states = batch.next_features.new_zeros(num_drafts, levels, batch.next_features.shape[2])
        text_ends = accumulate(batch.lengths)

        for sample, length, text_end in zip(batch.samples, batch.lengths, text_ends, strict=True):
            text_start = text_end - length
            is_in_text = (starts >= text_start) & (starts < text_end)
            draft_numbers = (is_in_text & (num_accepted < levels - 1)).nonzero()[:, 0].tolist()

            branches = []
            for number in draft_numbers:
                accepted = int(num_accepted[number])
                # Column t reads token t + 1, so that token is the root of the draft from column t.
                root = int(starts[number]) - text_start + 1
                branches.append(Branch(root + accepted, drafted[number, accepted:-1].tolist()))

            branch_states = states_of_branches(self.target, sample, branches)
            for number, state in zip(draft_numbers, branch_states, strict=True):
                states[number, int(num_accepted[number]) : -1] = state.to(states)
        return states


class _OwnPath:
    """Unrolls a head so that each level reads the head's best token from the level above."""

    starts: Tensor
    """The column [drafts] at which each draft begins, on the CPU."""

    def __init__(self, unroller: Unroller, head: PackedHead, batch: TrainingBatch) -> None:
        self._head = head
        self._embeddings = unroller.embeddings
        self._token_of_logit = unroller.draft_vocabulary[batch.vocabulary_rows]
        self._output_matrices = unroller.output_matrices(head, batch).detach()
        self.drafted: list[Tensor] = []
        """The token [drafts] that each draft has chosen, for each level that has run."""

    def unroll(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Stand in for `Head.unroll_from`."""
        self.starts = starts[0].nonzero()[:, 0]
        start_columns = self.starts.to(tokens.device)
        length = tokens.shape[1]

        # The head asks for a level's inputs only after it has yielded the level above.
        inputs = [LevelInputs(tokens, embeddings)]
        readouts = self._head.unroll_along(starts, inputs.__getitem__, features, levels, causal)
        for level, readout in enumerate(readouts):
            # A draft may run past the end of the batch. No loss reads what it guesses there.
            columns = (start_columns + level).clamp(max=length - 1)
            logits = F.linear(readout[0, columns].detach(), of_level(self._output_matrices, level))
            best_tokens = self._token_of_logit[first_largest(logits.float(), may_read=True)]
            self.drafted.append(best_tokens)

            # Each draft reads its token in the next column. The padding takes those past the end.
            padded_tokens = F.pad(tokens, (0, 1)).index_copy(1, columns + 1, best_tokens[None])
            next_tokens = padded_tokens[:, :length]
            inputs.append(LevelInputs(next_tokens, self._embeddings[next_tokens].to(embeddings)))
            yield readout


def _round_starts(trained_columns: list[int], accepted_from: list[int]) -> list[int]:
    """Return the columns of one text at which the rounds of decoding would begin."""
    starts = []
    next_start = 0
    for column in trained_columns:
        if column >= next_start:
            starts.append(column)
            next_start = column + accepted_from[column] + 1  # The target adds one more token.
    return starts


def _count_accepted(drafted: Tensor, starts: Tensor, batch: TrainingBatch) -> Tensor:
    """Count each draft's tokens [drafts, levels] that equal the text's, up to its first mistake.

    A text's last column has no label, so no draft is accepted beyond the end of its text.
    """
    labels = batch.labels[0].cpu()
    columns = starts[:, None] + torch.arange(drafted.shape[1])
    is_right = drafted == labels[columns.clamp(max=len(labels) - 1)]
    return is_right.long().cumprod(1).sum(1)


def _with_a_column_for_each_entry(drafts: Drafts) -> Drafts:
    """Repeat the columns of `drafts`, so that exactly one level is active in each of them."""
    assert drafts.active is not None
    active = drafts.active.clone()
    if not active.any():  # Even a batch without weights must give every parameter a gradient.
        active[0, 0] = True
    entry_levels, entry_columns = active.nonzero().unbind(1)
    is_the_entry = entry_levels == torch.arange(len(active))[:, None]

    device = drafts.readouts.device
    entry_columns = entry_columns.to(device)
    return replace(
        drafts,
        readouts=drafts.readouts[:, entry_columns],
        weights=drafts.weights[:, entry_columns] * is_the_entry.to(device),
        columns=drafts.columns[entry_columns],
        active=is_the_entry,
    )
