"""The feature and token losses, over one or more unrolled draft levels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.heads._eagle1 import Eagle1Head
from eagle.train._options import Hyperparameters

_LEVEL_DECAY = 0.6  # a deeper level only counts when those above it were accepted


@dataclass(frozen=True)
class Batch:
    """Already shifted: column t holds feature t and token t + 1, and predicts feature t + 1."""

    features: Tensor  # [rows, n, hidden]
    next_tokens: Tensor  # [rows, n]
    next_features: Tensor  # [rows, n, hidden]
    weights: Tensor  # [rows, n] each column's share of the step's loss; 0 for padding


class UnrolledAttention:
    """What a node `level` deep sees when decoding, for every column at once.

    Column t sees true features up to column t - level, then the one guess of each level between.
    """

    def __init__(self, columns: Tensor) -> None:
        self.positions = columns[None]
        self._distance = columns[:, None] - columns
        self._seen: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        seen = self._seen.setdefault(layer, [])
        level = len(seen)
        seen.append((key, value))
        if level == 0:
            return F.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        guesses = [self._distance == back for back in reversed(range(level))]
        visible = torch.cat([self._distance >= level, *guesses], 1)
        keys, values = (torch.cat(parts, 2) for parts in zip(*seen, strict=True))
        return F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)


def unroll(head: Eagle1Head, embeddings: Tensor, features: Tensor, levels: int) -> Iterator[Tensor]:
    """Yield each level's guesses [rows, n, hidden]. Its first `level` columns mean nothing."""
    attend = UnrolledAttention(torch.arange(features.shape[1], device=features.device))
    for _ in range(levels):
        predicted = head(embeddings, features, attend)
        yield predicted
        features = torch.cat([features[:, :1], predicted[:, :-1].detach()], 1)


@dataclass(frozen=True)
class Objective:
    embeddings: Tensor  # [vocab, hidden] the target's, frozen
    lm_head: Tensor  # [vocab, hidden]
    spread: Tensor  # [hidden] the unit of the feature loss
    settings: Hyperparameters

    def __call__(self, head: Eagle1Head, batch: Batch, vocabulary: Tensor) -> dict[str, Tensor]:
        """Weighted sums: the `loss`, and the first level's two losses and top-1 `agreement`."""
        counted = batch.weights > 0
        wanted = batch.next_features[counted]
        columns = counted.nonzero()[:, 1]
        lm_head = self.lm_head[vocabulary].float()
        teacher = F.linear(wanted, lm_head).softmax(-1)
        embeddings = self.embeddings[batch.next_tokens].float()

        levels = []
        for level, guesses in enumerate(
            unroll(head, embeddings, batch.features, self.settings.unroll)
        ):
            predicted, weights = guesses[counted], batch.weights[counted] * (columns >= level)
            logits = F.linear(predicted, lm_head)
            errors = F.smooth_l1_loss(
                predicted / self.spread, wanted / self.spread, reduction="none"
            )
            levels.append(
                {
                    "feature_loss": weights @ errors.mean(-1),
                    "token_loss": weights @ F.cross_entropy(logits, teacher, reduction="none"),
                    "agreement": weights @ (logits.max(-1)[1] == teacher.max(-1)[1]).float(),
                }
            )
        loss = torch.stack(
            [
                _LEVEL_DECAY**level * self.settings.feature_weight * sums["feature_loss"]
                + _LEVEL_DECAY**level * self.settings.token_weight * sums["token_loss"]
                for level, sums in enumerate(levels)
            ]
        ).sum()
        return {"loss": loss, **levels[0]}
