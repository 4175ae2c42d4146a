"""Compute the losses that need logits, and their gradients, a chunk of columns at a time.

Autograd would keep several tensors of logits for each level until the backward pass, which takes
gigabytes. Here each chunk is differentiated as soon as its logits exist, and then they are freed.
The backward pass only hands on the gradients that were collected in that way.

A *column* is a token's position in the batch, and an *entry* is one draft level at one column. A
*readout* is the head's output vector, which an output matrix turns into logits. The target's
distribution is p, and the head's is q.

To try another loss, write a function like the losses in `losses.py`. This file need not change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.ranking import first_largest
from eagle.core.tensors import to_device
from eagle.heads.base import of_level
from eagle.train.chunks import active_entries, column_chunks
from eagle.train.drafts import Drafts
from eagle.train.losses import Loss, cross_entropy, total_variation
from eagle.train.teacher import Teacher


class LossFactors(NamedTuple):
    """What each of the two losses is multiplied by at one level. With 0, it is not trained."""

    token_loss: float
    total_variation: float


class Targets(NamedTuple):
    """What the drafts are trained towards, and how much each of their entries counts."""

    teacher: Teacher
    """The output layer that turns `features` into the target's logits."""
    features: Tensor
    """The target's last hidden state at each column: [columns, hidden]."""
    weights: Tensor
    """The weight of each entry's loss: [levels, columns]."""


class TokenScores(NamedTuple):
    """Each entry's unweighted losses and correctness, as [levels, columns].

    A value that was not computed is 0.
    """

    token_loss: Tensor
    total_variation: Tensor
    is_correct: Tensor
    """1 where the head's best token is the target's best token, and 0 elsewhere."""


class _ChunkLosses(NamedTuple):
    """The losses [tokens] of one level in one chunk. A value that is not needed is None."""

    token_loss: Tensor | None = None
    total_variation: Tensor | None = None
    logit_gradient: Tensor | None = None
    """The gradient [tokens, vocab] of the two losses' sum, with respect to the draft's logits.

    It includes the `LossFactors`, but not the entries' weights.
    """


@dataclass(frozen=True)
class ChunkedLoss:
    """The token loss and the total variation, weighted and summed over levels and columns."""

    loss_function: Loss
    factors: Sequence[LossFactors]
    """For each level, what the two losses are multiplied by."""

    def __call__(
        self,
        drafts: Drafts,
        output_matrices: Tensor,
        targets: Targets,
        *,
        scores_all_levels: bool = False,
    ) -> tuple[Tensor, TokenScores]:
        """Return the total loss, and each entry's token loss, total variation and correctness.

        The total has gradients for `drafts.readouts` and for `output_matrices`, which is
        [1 or levels, vocab, width]. A term whose weight in `self.factors` is 0 is computed only for
        the log, and only at the first level unless `scores_all_levels` is set.
        """
        gradients = _Gradients(drafts.readouts, output_matrices)
        weights = targets.weights
        stacked_scores = weights.new_zeros(len(TokenScores._fields), *weights.shape)
        scores = TokenScores(*stacked_scores)

        with torch.no_grad():
            for chunk in column_chunks(drafts, vocab_size=output_matrices.shape[1]):
                self._score_chunk(
                    chunk,
                    drafts,
                    output_matrices,
                    targets,
                    scores=scores,
                    gradients=gradients,
                    scores_all_levels=scores_all_levels,
                )
            # Both of these are [2, levels]: the token loss, and then the total variation.
            factors = to_device(self.factors, weights.device, torch.float32).T
            level_losses = (stacked_scores[:2] * weights).sum(2)
            loss = (factors * level_losses).sum()

        return _WithGradients.apply(drafts.readouts, output_matrices, loss, gradients), scores

    @property
    def _has_closed_form(self) -> bool:
        """Whether only cross-entropy is trained. Its gradient, q - p, needs no autograd."""
        trains_variation = any(factors.total_variation for factors in self.factors)
        return self.loss_function is cross_entropy and not trains_variation

    def _score_chunk(
        self,
        chunk: slice,
        drafts: Drafts,
        output_matrices: Tensor,
        targets: Targets,
        *,
        scores: TokenScores,
        gradients: "_Gradients",
        scores_all_levels: bool,
    ) -> None:
        """Write every level's results for the columns of `chunk` into `scores` and `gradients`."""
        # The target's side is computed once, because all levels of a column share it.
        target_logits = targets.teacher(targets.features[chunk]).float()
        target_best = _argmax(target_logits)
        has_closed_form = self._has_closed_form
        # The closed form reads the target's probabilities, and a loss function reads its logits.
        target = target_logits.softmax(-1) if has_closed_form else target_logits
        del target_logits

        for level, active in active_entries(drafts, chunk):
            readouts = drafts.readouts[level, chunk][active]
            draft_logits = F.linear(readouts, of_level(output_matrices, level)).float()
            is_correct = _argmax(draft_logits) == target_best[active]
            scores.is_correct[level, chunk][active] = is_correct.float()

            needs = _Needs(
                factors=self.factors[level],
                reports_all_losses=scores_all_levels or level == 0,
                gradient=gradients.are_needed,
            )
            if has_closed_form:
                losses = _cross_entropy_in_closed_form(draft_logits, target[active], needs)
            else:
                losses = _by_autograd(self.loss_function, draft_logits, target[active], needs)

            if losses.token_loss is not None:
                scores.token_loss[level, chunk][active] = losses.token_loss.float()
            if losses.total_variation is not None:
                scores.total_variation[level, chunk][active] = losses.total_variation
            if losses.logit_gradient is not None:
                weights = targets.weights[level, chunk][active]
                readout_gradient = gradients.through_output_layer(
                    losses.logit_gradient, level, readouts, weights
                )
                gradients.of_readouts[level, chunk][active] = readout_gradient


def _argmax(logits: Tensor) -> Tensor:
    # `may_read` allows reading the tensor's values as a NumPy array, whose argmax is faster on a
    # CPU than torch's.
    return first_largest(logits, may_read=True)


class _Needs(NamedTuple):
    """What must be computed at one level."""

    factors: LossFactors
    """What each of the two losses is multiplied by."""
    reports_all_losses: bool
    """Whether a loss whose factor is 0 must be computed too, so that it can be reported."""
    gradient: bool
    """Whether the losses' gradient with respect to the draft's logits must be computed."""


def _cross_entropy_in_closed_form(
    draft_logits: Tensor, target_probabilities: Tensor, needs: _Needs
) -> _ChunkLosses:
    """Compute the cross-entropy, its gradient q - p, and the total variation |q - p| / 2.

    The total variation gets no gradient, because this function is never used when it is trained.
    To make the default loss fast, the function works in place, and overwrites `draft_logits`.
    """
    factor = needs.factors.token_loss
    if not factor and not needs.reports_all_losses:
        return _ChunkLosses()

    log_q = draft_logits.log_softmax(-1)
    scratch = draft_logits
    token_loss = -torch.mul(log_q, target_probabilities, out=scratch).sum(-1)
    q_minus_p = log_q.exp_().sub_(target_probabilities)

    variation = None
    if needs.reports_all_losses:
        variation = torch.abs(q_minus_p, out=scratch).sum(-1) / 2
    gradient = None
    if factor and needs.gradient:
        gradient = q_minus_p.mul_(factor)
    return _ChunkLosses(token_loss, variation, gradient)


def _by_autograd(
    loss_function: Loss, draft_logits: Tensor, target_logits: Tensor, needs: _Needs
) -> _ChunkLosses:
    """Compute any token loss and the total variation, and differentiate them with autograd."""
    draft_logits.requires_grad_()
    trained_losses: list[Tensor] = []
    output_gradients: list[Tensor] = []

    def compute(function: Loss, factor: float) -> Tensor | None:
        if not factor and not needs.reports_all_losses:
            return None
        is_trained = needs.gradient and factor != 0
        with torch.set_grad_enabled(is_trained):
            values = function(draft_logits, target_logits)
        if is_trained:
            trained_losses.append(values)
            output_gradients.append(torch.full_like(values, factor))
        return values.detach()

    token_loss = compute(loss_function, needs.factors.token_loss)
    variation = compute(total_variation, needs.factors.total_variation)
    gradient = None
    if trained_losses:
        (gradient,) = torch.autograd.grad(trained_losses, draft_logits, output_gradients)
    return _ChunkLosses(token_loss, variation, gradient)


class _Gradients:
    """Collects the loss's gradients for the readouts and the output matrices, in float32."""

    def __init__(self, readouts: Tensor, output_matrices: Tensor) -> None:
        self._output_matrices = output_matrices
        trains_matrices = torch.is_grad_enabled() and output_matrices.requires_grad
        self.are_needed = trains_matrices or (torch.is_grad_enabled() and readouts.requires_grad)
        self.of_readouts = torch.zeros_like(readouts, dtype=torch.float32)
        self.of_matrices: Tensor | None = None
        if trains_matrices:
            self.of_matrices = torch.zeros_like(output_matrices, dtype=torch.float32)

    def through_output_layer(
        self, logit_gradient: Tensor, level: int, readouts: Tensor, weights: Tensor
    ) -> Tensor:
        """Backpropagate `logit_gradient` through the output layer, with each token's `weights`.

        Return the gradient of `readouts`, and add the output matrix's gradient to `of_matrices`.

        The `weights` are so small that they would underflow in a half-precision matrix product. So
        the readouts' gradient is weighted after its product. The matrix's gradient must be weighted
        before its product, so there the weights are divided by the largest one, and the result is
        scaled back.
        """
        matrix = of_level(self._output_matrices, level)
        logit_gradient = logit_gradient.to(matrix.dtype)

        if self.of_matrices is not None:
            largest_weight = weights.abs().max().clamp(min=1e-30)
            relative_weights = weights / largest_weight
            weighted_readouts = (readouts * relative_weights[:, None]).to(matrix.dtype)
            matrix_gradient = logit_gradient.T @ weighted_readouts
            of_level(self.of_matrices, level).addcmul_(matrix_gradient, largest_weight)

        return (logit_gradient @ matrix) * weights[:, None]


class _WithGradients(torch.autograd.Function):
    """Connects a finished loss to autograd's graph, with gradients that are already known."""

    @staticmethod
    def forward(
        context: Any, readouts: Tensor, output_matrices: Tensor, loss: Tensor, gradients: _Gradients
    ) -> Tensor:
        context.gradients = gradients.of_readouts, gradients.of_matrices
        return loss

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (loss_gradient,) = output_gradients
        of_readouts, of_matrices = context.gradients
        context.gradients = None  # This lets the gradients be freed once autograd has used them.

        of_readouts.mul_(loss_gradient)
        if of_matrices is not None:
            of_matrices.mul_(loss_gradient)
        return of_readouts, of_matrices, None, None
