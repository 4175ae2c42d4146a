"""A head: EAGLE-1 with DSpark's Markov bias, which adds logits that depend only on the last token.

eagle train --head markov_eagle_head:MarkovEagleHead --data data.jsonl --output-dir markov
eagle generate "Why?" --head markov_eagle_head:MarkovEagleHead --ea-model-path markov
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from eagle.drafters import Drafting
from eagle.heads import Attend, Causal, Eagle1Config, Eagle1Head, HeadDrafter

RANK = 64


class MarkovEagleHead(Eagle1Head):
    """A token's Markov embedding is appended to its embedding, and then to the head's state."""

    def __init__(self, config: Eagle1Config) -> None:
        super().__init__(config)
        self.markov_w1 = nn.Embedding(config.vocab_size, RANK)
        self.markov_w2 = nn.Linear(RANK, config.draft_vocab_size, bias=False)
        nn.init.normal_(self.markov_w1.weight, std=0.1)

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        hidden = self.config.target_hidden_size
        predicted = super().forward(embeddings[..., :hidden], state[..., :hidden], attend)
        return torch.cat([predicted, embeddings[..., hidden:]], -1)

    def bias_weight(self) -> Tensor:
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
        both = torch.cat([embeddings, self.markov_w1(tokens)], -1)
        return super().unroll_from(starts, tokens, both, features, levels, causal)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        def embed(tokens: Tensor) -> Tensor:
            return torch.cat([drafter.embed(tokens), self.markov_w1(tokens)], -1)

        def logits(readout: Tensor) -> Tensor:
            state, markov = readout[..., :-RANK], readout[..., -RANK:]
            return drafter.output_layers[0](state) + self.markov_w2(markov)

        biased = replace(drafter, embed=embed, output_layers=[logits])
        return super().start_drafting(biased, rows, capacity)
