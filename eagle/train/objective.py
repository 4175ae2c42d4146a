"""The training loss of a head, summed over its unrolled draft levels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle.heads.base import Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.nn.flash import Causal, torch_causal
from eagle.nn.sdpa import without_cudnn
from eagle.train.chunked_loss import ChunkedLoss
from eagle.train.data.batches import TrainingBatch
from eagle.train.losses import find_loss, total_variation
from eagle.train.options import Hyperparameters
from eagle.train.teacher import Teacher


class Objective(nn.Module):
    """The head together with its loss. This is the module that a back end trains."""

    def __init__(
        self,
        head: Head,
        embeddings: Tensor,  # [vocab, hidden] The target's, which stay frozen.
        teacher: Teacher,  # It covers the draft vocabulary.
        statistics: FeatureStatistics,
        settings: Hyperparameters,
        causal: Causal = torch_causal,
    ) -> None:
        super().__init__()
        self.head, self._embeddings, self._teacher = head, embeddings, teacher
        self._causal, self._losses = causal, [find_loss(settings.loss), total_variation]
        device = embeddings.device
        head.read_embeddings(embeddings.__getitem__)
        std = statistics.std[-head.config.target_hidden_size :].to(device)
        self._feature_std = std if settings.input_scaling else torch.ones_like(std)
        self._readout_scale = head.readout_scale(statistics).to(device)
        # The weights of the feature loss, the token loss and total variation: [3, levels].
        factors = [settings.feature_weight, settings.token_weight, settings.tv_weight]
        decay = settings.level_decay ** torch.arange(settings.unroll)
        mix = torch.outer(torch.tensor(factors), decay)
        self._mix, self._token_factors = mix.to(device), mix[1:].T.tolist()

    def forward(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Return the loss, and weighted sums [5, levels] that `summarize` reads."""
        dtype, levels = next(self.head.parameters()).dtype, self._mix.shape[1]
        counted = batch.weights > 0
        columns = counted.nonzero()[:, 1]
        reached = columns >= torch.arange(levels, device=columns.device)[:, None]
        starts = batch.starts
        if starts is None:  # These are the drafts that reach a counted column.
            starts = F.pad(counted, (0, levels - 1)).unfold(1, levels, 1).any(2).float()
        begun = torch.stack([starts.roll(level, 1)[counted] for level in range(levels)])
        weights, wanted = batch.weights[counted] * reached * begun, batch.next_features[counted]
        tokens, features = batch.next_tokens, batch.features.to(dtype)
        embeddings = self._embeddings[tokens].to(dtype)
        with without_cudnn(), parametrize.cached():
            unrolled = self.head.unroll_from(
                starts > 0, tokens, embeddings, features, levels, self._causal
            )
            readouts = torch.stack([level[counted] for level in unrolled])  # [levels, n, hidden]

        feature_sums = weights.new_zeros(levels)
        bias = self.head.bias_weight()
        states = readouts if bias is None else readouts[..., : -bias.shape[1]]
        if self.head.feature_weight is not None and states.shape[2] == wanted.shape[1]:
            errors = (states * self._readout_scale - wanted) / self._feature_std
            errors = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").mean(-1)
            feature_sums = (weights * errors).sum(1)

        self._teacher = self._teacher.to(dtype)
        chosen = slice(None) if batch.vocabulary is None else batch.vocabulary
        teacher = self._teacher.among(chosen)
        own = [layer.weight[chosen] for layer in self.head.output_layers()] or [teacher.weight]
        lm_heads = torch.stack(own) if len(own) > 1 else own[0][None]
        if bias is not None:
            lm_heads = torch.cat([lm_heads, bias[chosen].expand(len(lm_heads), -1, -1)], 2)
        token_loss, token_sums = ChunkedLoss.apply(
            readouts,
            lm_heads,
            wanted.to(dtype),
            teacher,
            weights,
            self._losses,
            self._token_factors,
            batch.starts is not None,
        )
        sums = torch.cat([feature_sums[None].detach(), token_sums, weights.sum(1)[None]])
        return self._mix[0] @ feature_sums + token_loss, sums

    def summarize(self, sums: Tensor) -> dict[str, Any]:
        """Return the whole loss, the first level's parts, and each level's top-1 `accuracy`."""
        feature, token, variation, agreement, weight = sums.tolist()
        return {
            "loss": float((self._mix * sums[:3]).sum()),
            "feature_loss": feature[0],
            "token_loss": token[0],
            "tv_loss": variation[0],
            "accuracy": [a / w if w else None for a, w in zip(agreement, weight, strict=True)],
        }
