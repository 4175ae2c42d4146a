"""The EAGLE-1/2 head: one definition for training and decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle.nn._architecture import Architecture
from eagle.nn._layer import Attend
from eagle.nn._stack import LayerStack


@dataclass(frozen=True)
class HeadConfig:
    shape: Architecture
    fc_bias: bool = True


class Eagle1Head(nn.Module):
    """From the target's feature at position t and token t + 1, predict its feature at t + 1.

    A feature is the target's last hidden state, after the final norm, so the target's own
    embeddings and lm_head serve the head, and the output can be fed back as the next input.
    """

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.shape.hidden_size
        self.fc = nn.Linear(2 * hidden, hidden, bias=config.fc_bias)
        self.layers = LayerStack(config.shape, first_input_norm=False)

    def forward(self, embeddings: Tensor, features: Tensor, attend: Attend) -> Tensor:
        """The inputs and the result are [rows, tokens, hidden]."""
        return self.layers(self.fc(torch.cat([embeddings, features], -1)), attend)
