"""A head: EAGLE-3 with a gate over four taps, and an auxiliary loss.

docs/tutorials/train-a-head.md walks through it.

eagle train --head 'gated_head:GatedHead(feature_share=0.2)' --data data.jsonl --output-dir gated
eagle generate "Why?" --head gated_head:GatedHead --ea-model-path gated
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads import Architecture, Eagle3Config, Eagle3Head, Level

NUM_TAPS = 4


@dataclass(frozen=True, kw_only=True)
class GatedConfig(Eagle3Config):
    feature_share: float = 0.1
    """The weight of the auxiliary loss."""

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        """Return the taps that were given or stored, or else four that are evenly spaced."""
        if self.taps:
            return self.taps
        return tuple(target.layers * n // (NUM_TAPS + 1) for n in range(1, NUM_TAPS + 1))


class GatedHead(Eagle3Head):
    """EAGLE-3, in which the target's last hidden state decides how much of each tap is read."""

    Config = GatedConfig

    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        assert config.taps is not None  # They hold what `taps_in` returned.
        self.gate = nn.Linear(config.target_hidden_size, len(config.taps))

    def project(self, features: Tensor) -> Tensor:
        """Multiply each tap by its gate, and then fuse the taps as EAGLE-3 does."""
        hidden_size = self.config.target_hidden_size
        states = features.unflatten(-1, (-1, hidden_size))  # [..., taps + 1, hidden]
        tap_states = states[..., :-1, :]
        last_state = states[..., -1:, :]

        # Each gate lies between 0 and 2, so that an untrained one is near 1.
        gates = 2 * self.gate(F.rms_norm(last_state, (hidden_size,))).sigmoid()  # [..., 1, taps]
        gated_states = torch.cat([tap_states * gates.mT, last_state], dim=-2)
        return super().project(gated_states.flatten(-2))

    def terms(self, level: Level) -> dict[str, Tensor]:
        """Add a loss that pulls the state towards the direction of the target's next feature."""
        distance = 1 - F.cosine_similarity(level.state, level.next_features, dim=-1)
        return {"direction": self.config.feature_share * distance}
