"""A head: EAGLE-3 with a gate over four taps, and an auxiliary loss
(docs/tutorials/train-a-head.md).

eagle train --head 'gated_head:GatedHead(feature_share=0.2)' --data data.jsonl --output-dir gated
eagle generate "Why?" --head gated_head:GatedHead --ea-model-path gated
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads import Architecture, Eagle3Config, Eagle3Head, Level


@dataclass(frozen=True, kw_only=True)
class GatedConfig(Eagle3Config):
    feature_share: float = 0.1  # The weight of the auxiliary loss.

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        return self.taps or tuple(target.layers * n // 5 for n in (1, 2, 3, 4))


class GatedHead(Eagle3Head):
    Config = GatedConfig

    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        self.gate = nn.Linear(config.target_hidden_size, len(config.taps or ()))

    def project(self, features: Tensor) -> Tensor:
        """The last hidden state decides how much of each tap is read."""
        parts = features.unflatten(-1, (-1, self.config.target_hidden_size))
        last = F.rms_norm(parts[..., -1, :], parts.shape[-1:])
        gates = F.pad(2 * self.gate(last).sigmoid(), (0, 1), value=1.0)
        return super().project((parts * gates[..., None]).flatten(-2))

    def terms(self, level: Level) -> dict[str, Tensor]:
        """Pull the state towards the direction of the target's next feature."""
        distance = 1 - F.cosine_similarity(level.state, level.next_features, dim=-1)
        return {"direction": self.config.feature_share * distance}
