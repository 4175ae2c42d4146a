"""The training loss of a head, summed over its unrolled draft levels."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle import registry
from eagle.core.tensors import describe
from eagle.errors import require
from eagle.heads.base import Head, Level
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.train.chunked_loss import ChunkedLoss
from eagle.train.data.batches import TrainingBatch
from eagle.train.drafts import Drafts, Unroller
from eagle.train.losses import find_loss, total_variation
from eagle.train.options import Hyperparameters

_PARTS = ("feature_loss", "token_loss", "tv_loss")


class Objective(nn.Module):
    """The head together with its loss. This is the module that a back end trains."""

    def __init__(
        self,
        head: Head,
        unroller: Unroller,
        statistics: FeatureStatistics,
        settings: Hyperparameters,
    ) -> None:
        super().__init__()
        self.head, self.unroller, self._settings = head, unroller, settings
        self._losses, self._names = [find_loss(settings.loss), total_variation], list(_PARTS)
        self._loss_terms: Any = getattr(self._losses[0], "terms", lambda level: {})
        self._reports_all = getattr(self._losses[0], "reads_acceptance", False)
        for layer in head.output_layers():
            layer.requires_grad_(settings.train_lm_head)
        head.begin_training(**registry.accepted_options(head.begin_training, vars(settings)))
        self._reports_all |= head.reads_acceptance
        head.read_embeddings(unroller.embeddings.__getitem__)
        device = unroller.embeddings.device
        std = statistics.std[-head.config.target_hidden_size :].to(device)
        self._feature_std = std if settings.input_scaling else torch.ones_like(std)
        self._readout_scale = head.readout_scale(statistics).to(device)
        decay = settings.level_decay if settings.level_weights == "decay" else 1.0
        by_level = decay ** torch.arange(settings.unroll)
        factors = torch.outer(by_level, torch.tensor([settings.token_weight, settings.tv_weight]))
        self._decay, self._token_factors = by_level.to(device), factors.tolist()

    def forward(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Return the loss, and weighted sums that `summarize` reads."""
        head, settings = self.head, self._settings
        dtype = next(head.parameters()).dtype
        self.unroller = unroller = replace(self.unroller, teacher=self.unroller.teacher.to(dtype))
        # A level that is recomputed must find the same state of this cache as at first.
        with nullcontext() if unroller.packing.recomputes else parametrize.cached():
            drafts = unroller.drafts(head, batch, settings.unroll)
        lm_heads, weights = unroller.output_weights(head, batch), drafts.weights
        if settings.level_weights == "d-pace":
            chances, _ = unroller.score(drafts, lm_heads, batch)
            weights = weights * d_pace(drafts, chances, settings.d_pace_alpha, len(batch.weights))

        wanted, bias = batch.next_features[0, drafts.columns], head.bias_weight()
        teacher = unroller.teacher.among(
            slice(None) if batch.vocabulary is None else batch.vocabulary
        )
        rest = wanted.to(dtype), teacher, weights, self._losses, self._token_factors, drafts.active
        loss, values = ChunkedLoss.apply(drafts.readouts, lm_heads, *rest, self._reports_all)
        states = drafts.readouts if bias is None else drafts.readouts[..., : -bias.shape[1]]
        if head.ranks_without_bias:
            loss = loss + ChunkedLoss.apply(states, lm_heads[..., : states.shape[2]], *rest)[0]
        errors = self._feature_errors(states, wanted)
        terms = self._terms(drafts, batch, wanted, (1 - values[1]).clamp(0, 1))
        others = sum(terms.values(), (settings.feature_weight or 0) * errors)
        loss = loss + self._decay @ (weights * others).sum(1)

        self._names = [*_PARTS, *(f"{name}_loss" for name in terms)]
        parts = torch.stack([errors, values[0], values[1], *terms.values()])[:, 0]
        counts = torch.stack([values[2] * drafts.weights, drafts.weights]).sum(2).flatten()
        return loss, torch.cat([loss[None], parts @ drafts.weights[0], counts]).detach()

    def summarize(self, sums: Tensor) -> dict[str, Any]:
        """Return the whole loss, the first level's parts, and each level's top-1 `accuracy`."""
        means, counts = sums.tensor_split([1 + len(self._names)])
        agreed, weights = counts.view(2, -1).tolist()
        accuracy = [a / w if w else None for a, w in zip(agreed, weights, strict=True)]
        return dict(zip(["loss", *self._names], means.tolist(), strict=True), accuracy=accuracy)

    def _feature_errors(self, states: Tensor, wanted: Tensor) -> Tensor:
        """Return each token's smooth L1 loss [levels, n]. At weight 0, only level 0 has one."""
        if self.head.feature_weight is None or states.shape[2] != wanted.shape[1]:
            return wanted.new_zeros(states.shape[:2])
        own = states if self._settings.feature_weight else states[:1].detach()
        errors = (own * self._readout_scale - wanted) / self._feature_std
        errors = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").mean(-1)
        return F.pad(errors, (0, 0, 0, len(states) - len(own)))

    def _terms(
        self, drafts: Drafts, batch: TrainingBatch, wanted: Tensor, acceptance: Tensor
    ) -> dict[str, Tensor]:
        """Return the head's and the loss's terms as [levels, n]. A level may leave some out."""
        tokens, found = batch.next_tokens[0, drafts.columns], dict[str, list[Tensor]]()
        for number, state in enumerate(drafts.readouts):
            chances = acceptance[number] if self._reports_all else None
            level = Level(number, state, tokens, wanted, drafts.weights[number] > 0, chances)
            for name, values in (self.head.terms(level) | self._loss_terms(level)).items():
                require(
                    isinstance(values, Tensor) and values.shape == tokens.shape,
                    f"the term {name} is {describe(values)}, but it must have one value for each "
                    f"token: {list(tokens.shape)}",
                )
                require(f"{name}_loss" not in _PARTS, f"the term {name} has a built-in one's name")
                levels = found.setdefault(name, list(torch.zeros_like(drafts.weights)))
                levels[number] = values.float().where(level.mask, 0)
        return {name: torch.stack(levels) for name, levels in found.items()}


def d_pace(drafts: Drafts, chances: Tensor, alpha: float, length: int) -> Tensor:
    """Weigh each level of a draft by the accepted length that depends on it (D-PACE).

    That is the sum, over this level and the deeper ones, of the chance that the draft is right so
    far. Each level's own chance is first moved towards 1 by `alpha`.
    """
    is_counted = drafts.by_start(drafts.weights, length) > 0
    smoothed = (alpha + (1 - alpha) * drafts.by_start(chances, length)).where(is_counted, 1)
    return drafts.by_column((smoothed.cumprod(0) * is_counted).flip(0).cumsum(0).flip(0))
