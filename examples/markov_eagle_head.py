"""A head: EAGLE-1 with DSpark's Markov bias, which adds logits that depend only on the last token.

With g EAGLE-1's predicted feature and x the token that the head has just read:

    logits = lm_head(g) + W2 W1[x]

W1[x] is the token's Markov embedding. It is appended to the token's ordinary embedding on the way
in, and to the predicted feature on the way out. EAGLE's training pass and drafting then carry it
along unchanged.

eagle train --head markov_eagle_head:MarkovEagleHead --data data.jsonl --output-dir markov
eagle generate "Why?" --head markov_eagle_head:MarkovEagleHead --ea-model-path markov
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from eagle.drafters import Drafting
from eagle.heads import Attend, Causal, Eagle1Config, Eagle1Head, HeadDrafter

RANK = 64  # The width of a Markov embedding.


class MarkovEagleHead(Eagle1Head):
    """EAGLE-1, whose embeddings and states each end in RANK numbers of a Markov embedding."""

    def __init__(self, config: Eagle1Config) -> None:
        super().__init__(config)
        self.markov_w1 = nn.Embedding(config.vocab_size, RANK)
        self.markov_w2 = nn.Linear(RANK, config.draft_vocab_size, bias=False)
        nn.init.normal_(self.markov_w1.weight, std=0.1)

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        """Run EAGLE-1 without the Markov embeddings, and append the new token's to the result."""
        hidden = self.config.target_hidden_size
        predicted = super().forward(embeddings[..., :hidden], state[..., :hidden], attend)
        markov_embeddings = embeddings[..., hidden:]
        return torch.cat([predicted, markov_embeddings], -1)

    def bias_weight(self) -> Tensor:
        """Tell training which matrix turns the readout's last RANK numbers into logits."""
        return self.markov_w2.weight

    def unroll_from(
        self,
        starts: Tensor,
        tokens: Tensor,
        embeddings: Tensor,
        features: Tensor,
        levels: int,
        causal: Causal,
    ) -> Iterator[Tensor]:
        """Append the Markov embeddings to the embeddings that training reads."""
        extended = torch.cat([embeddings, self.markov_w1(tokens)], -1)
        return super().unroll_from(starts, tokens, extended, features, levels, causal)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        """Draft as EAGLE does, with an embedding and an output layer that know the Markov part."""

        def embed(tokens: Tensor) -> Tensor:
            return torch.cat([drafter.embed(tokens), self.markov_w1(tokens)], -1)

        def output_layer(readout: Tensor) -> Tensor:
            predicted = readout[..., :-RANK]
            markov_embeddings = readout[..., -RANK:]
            return drafter.output_layers[0](predicted) + self.markov_w2(markov_embeddings)

        extended_drafter = replace(drafter, embed=embed, output_layers=[output_layer])
        return super().start_drafting(extended_drafter, rows, capacity)
