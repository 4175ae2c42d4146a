"""A head: a GRU cell carries the target's last hidden state from one draft level to the next.

eagle train --head gru_head:GruHead --data data.jsonl --output-dir gru
eagle generate "Why is the sea salty?" --head gru_head:GruHead --ea-model-path gru
"""

import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads import HeadConfig, StepHead


class GruHead(StepHead):
    """A recurrent head between the target's own embeddings and output layer.

    Every state is [rows, n, hidden], where n counts the drafts that take a step together.
    """

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        hidden = config.target_hidden_size
        self.encoder = nn.Linear(hidden, hidden)
        self.cell = nn.GRUCell(hidden, hidden)
        self.decoder = nn.Linear(hidden, hidden)

    def project(self, features: Tensor) -> Tensor:
        """Turn the target's last hidden state into the first state."""
        return self.encoder(normalized(features)).tanh()

    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        """Read one more token in each draft, and return the new state."""
        # The cell takes one batch axis, so the rows and the drafts are flattened into it.
        inputs = normalized(embeddings).flatten(0, 1)
        new_state = self.cell(inputs, state.flatten(0, 1))
        return new_state.view_as(state)

    def readout(self, state: Tensor, level: int) -> Tensor:
        """Return the vector that the target's output layer turns into logits."""
        return self.decoder(state)


def normalized(values: Tensor) -> Tensor:
    """Scale each vector to a root mean square of 1, as the two inputs differ much in size."""
    return F.rms_norm(values, values.shape[-1:], eps=1e-6)
