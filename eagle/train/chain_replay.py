"""Work out the rounds that a chain of drafts would take on a stored text, without decoding.

A draft token counts as accepted if it equals the text's token at that position. A *column* is a
position of the text, at which a draft can begin. `accepted_lengths` unrolls the head over the whole
text, and so finds how far the draft from every column would get. `replay_chain` then visits only
the columns at which a round of decoding would begin.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from eagle.evaluation.analysis.metrics import Totals
from eagle.heads.base import Head
from eagle.options import PAPER_CHAIN_LEVELS
from eagle.train.data.batches import TrainingBatch
from eagle.train.drafts import Unroller
from eagle.train.label_scores import score_labels

# A block head drafts from at most this many columns, called *anchors*, in one pass. Drafting from
# every column of a long text at once would not fit in memory.
_MAX_ANCHORS = 1024


@torch.no_grad()
def accepted_lengths(unroller: Unroller, head: Head, batch: TrainingBatch, levels: int) -> Tensor:
    """For the draft from each column, count the right tokens before its first wrong one: [length].

    The result is 0 at the columns that do not count towards the loss.
    """
    output_matrices = unroller.output_matrices(head, batch)
    lengths = torch.zeros(len(batch.loss_weights), dtype=torch.long)
    # Most heads draft from all columns in one pass. For a block head that would not fit in memory.
    # So each of its passes drafts from one group of columns, which `anchor_weights` selects.
    for anchor_weights in _groups_of_anchors(head, batch):
        drafts = unroller.drafts(head, replace(batch, anchor_weights=anchor_weights), levels)
        is_right = score_labels(drafts, output_matrices, unroller.labels_of(drafts, batch)).is_best

        # `accepted_length_from` turns probabilities of acceptance into an expected length. Here
        # each probability is 0 or 1, so the length is exact.
        from_first_level = drafts.accepted_length_from(is_right)[0]
        begins_here = drafts.weights[0] > 0
        lengths[drafts.columns.cpu()] += (from_first_level * begins_here).long().cpu()
    return lengths


def replay_chain(accepted_from: Tensor, in_answer: Sequence[bool], levels: int) -> Totals:
    """Walk through a text's answers round by round, as decoding would, and count the rounds.

    `accepted_from` is a result of `accepted_lengths`. `in_answer` says for each column whether the
    token that it reads is part of an answer.
    """
    accepted_at_column = accepted_from.tolist()
    accepted_by_round = []
    checked_by_round = []  # A round checks its drafts up to and including the first wrong one.
    total_emitted = 0

    for column, end in _answer_spans(in_answer):
        while column < end:
            tokens_left = end - column
            accepted = min(accepted_at_column[column], tokens_left)
            emitted = min(accepted + 1, tokens_left)  # The target adds one more token.
            accepted_by_round.append(accepted)
            checked_by_round.append(min(emitted, levels))
            total_emitted += emitted
            column += emitted

    # The acceptance rate at each level is `alpha / alpha_num`: the number of rounds that accepted
    # a draft at that level, divided by the number that checked a draft there.
    return Totals(
        new_tokens=total_emitted,
        wall_time=None,
        rounds=len(accepted_by_round),
        round_tokens=total_emitted,
        alpha=_rounds_reaching_each_level(accepted_by_round),
        alpha_num=_rounds_reaching_each_level(checked_by_round),
    )


def _groups_of_anchors(head: Head, batch: TrainingBatch) -> list[Tensor | None]:
    """Split the answers' columns into groups, and return a mask [length] for each group.

    The columns of a group are the *anchors*, from which one pass drafts. For a head that drafts
    from all columns at once, the result is `[None]`.
    """
    if not head.draws_anchors:
        return [None]
    answer_columns = batch.loss_weights.nonzero()[:, 0]
    no_anchors = torch.zeros(len(batch.loss_weights))
    return [no_anchors.index_fill(0, group, 1) for group in answer_columns.split(_MAX_ANCHORS)]


def _answer_spans(in_answer: Sequence[bool]) -> list[tuple[int, int]]:
    """Return, for each answer, the range (start, end) of the columns that predict its tokens.

    An answer's last column predicts the token that closes the answer, which counts too. Only the
    text's very last column is left out, because no token follows it.
    """
    spans = []
    start = 0
    for is_answer, columns in groupby(in_answer):
        end = start + len(list(columns))
        if is_answer:
            spans.append((start, min(end, len(in_answer) - 1)))
        start = end
    return spans


def _rounds_reaching_each_level(depths: Sequence[int]) -> list[int]:
    """Count, for each level, the rounds whose depth is at least that level.

    The levels run from 1 to `PAPER_CHAIN_LEVELS`, the length of the chain on which the EAGLE papers
    measure acceptance rates.
    """
    levels = range(1, PAPER_CHAIN_LEVELS + 1)
    return [sum(1 for depth in depths if depth >= level) for level in levels]
