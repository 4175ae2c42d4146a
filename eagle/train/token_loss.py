"""The part of the loss that compares the head's distribution q with the target's distribution p.

It takes one of three forms:

- Normally it is `--loss` at every drafted token, plus the total variation times `--tv-weight`. Each
  level is weighted by `--level-decay`.
- A loss that has the method `over_levels`, such as `chained-tv`, combines the levels of each draft
  by itself.
- Under `--on-policy`, the tokens that the target rejects get the reverse KL divergence in place of
  `--loss`.

All three are computed by `ChunkedLoss`, so the logits of a whole batch never exist at once.
"""

from dataclasses import replace

import torch
from torch import Tensor

from eagle.train.chunked_loss import ChunkedLoss, LossFactors, Targets, TokenScores
from eagle.train.drafts import Drafts
from eagle.train.losses import Loss, over_levels_of, reverse_kl
from eagle.train.options import Hyperparameters


class TokenLoss:
    """Sums a loss function over a batch's drafts.

    `level_factors` [levels] holds the weight of each level. A loss whose weight is 0 is normally
    computed only at the first level, for the log. With `scores_all_levels`, the scores are complete
    at every level.
    """

    def __init__(
        self,
        function: Loss,
        settings: Hyperparameters,
        level_factors: Tensor,
        *,
        scores_all_levels: bool,
    ) -> None:
        self._over_levels = over_levels_of(function)
        self._token_weight = settings.token_weight
        self._scores_all_levels = scores_all_levels
        if self._over_levels:  # Such a loss weighs the levels by itself.
            level_factors = torch.ones_like(level_factors)

        factors = [
            LossFactors(
                token_loss=float(factor * settings.token_weight),
                total_variation=float(factor * settings.tv_weight),
            )
            for factor in level_factors
        ]
        self._chosen_loss = ChunkedLoss(function, factors)
        self._loss_of_rejected = ChunkedLoss(reverse_kl, factors)

    def __call__(
        self, drafts: Drafts, output_matrices: Tensor, targets: Targets, is_rejected: Tensor | None
    ) -> tuple[Tensor, TokenScores]:
        """Return the weighted sum of the losses, and each entry's unweighted scores.

        `is_rejected` [levels, columns] is on the CPU, and is given only for on-policy drafts.
        """
        if self._over_levels:
            return self._combined_over_levels(drafts, output_matrices, targets)
        if is_rejected is None:
            return self._sum(self._chosen_loss, drafts, output_matrices, targets)

        assert drafts.active is not None
        accepted = replace(drafts, active=drafts.active & ~is_rejected)
        rejected = replace(drafts, active=drafts.active & is_rejected)
        accepted_loss, accepted_scores = self._sum(
            self._chosen_loss, accepted, output_matrices, targets
        )
        rejected_loss, rejected_scores = self._sum(
            self._loss_of_rejected, rejected, output_matrices, targets
        )
        # An entry that is not active scores 0, so adding the two sets of scores merges them.
        scores = TokenScores(*map(torch.add, accepted_scores, rejected_scores))
        return accepted_loss + rejected_loss, scores

    def _sum(
        self, loss: ChunkedLoss, drafts: Drafts, output_matrices: Tensor, targets: Targets
    ) -> tuple[Tensor, TokenScores]:
        return loss(drafts, output_matrices, targets, scores_all_levels=self._scores_all_levels)

    def _combined_over_levels(
        self, drafts: Drafts, output_matrices: Tensor, targets: Targets
    ) -> tuple[Tensor, TokenScores]:
        """Compute a loss in which each token's share depends on the other levels of its draft.

        `ChunkedLoss` differentiates a chunk as soon as it has the chunk's logits, so it must know
        each token's weight in advance. A first pass therefore computes only the tokens' losses.
        The derivative of the total with respect to each of them is its weight in a second pass. By
        the chain rule, the second pass then has the gradient of the total.
        """
        assert self._over_levels is not None
        with torch.no_grad():
            _, scores = self._sum(self._chosen_loss, drafts, output_matrices, targets)

        with torch.enable_grad():
            token_losses = scores.token_loss.clone().requires_grad_()
            counted_losses = token_losses.where(targets.weights > 0, 0)
            combined = drafts.along_each_draft(self._over_levels, counted_losses, neutral_value=0)
            total = (targets.weights * combined).sum()
            (derivatives,) = torch.autograd.grad(total, token_losses)
        loss = self._token_weight * total.detach()
        if not torch.is_grad_enabled():
            return loss, scores

        weighted_targets = targets._replace(weights=derivatives)
        linearized, _ = self._sum(self._chosen_loss, drafts, output_matrices, weighted_targets)
        # The bracket has the value 0, and the gradient of the total.
        return loss + (linearized - linearized.detach()), scores
