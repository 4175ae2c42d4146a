"""The head of EAGLE-1 and EAGLE-2. It predicts the target's next last hidden state."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from eagle.heads.base import (
    Fields,
    Tensors,
    checked_draft_vocab_size,
)
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, layer_fields, parse_sizes
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend
from eagle.nn.stack import LayerStack

_RIDGE = 1e-2


@dataclass(frozen=True, kw_only=True)
class Eagle1Config(EagleConfig):
    fc_bias: bool


class Eagle1Head(EagleHead):
    Config = Eagle1Config
    # Each level's state is trained to match the target's feature, and not to help deeper levels.
    feature_weight, trains_through_levels = 1.0, False

    def __init__(self, config: Eagle1Config) -> None:
        super().__init__(config)
        hidden = config.shape.hidden_size
        self.fc = nn.Linear(2 * hidden, hidden, bias=config.fc_bias)
        self.layers = LayerStack(config.shape, first_input_norm=False)

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        return self.layers(self.fc(torch.cat([embeddings, state], -1)), attend)

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        std, rms = statistics.std, statistics.features.square().mean().sqrt()
        scales = {"fc": std[:, None] / torch.cat([statistics.embedding_rms.expand_as(std), std])}
        for index in range(len(self.layers)):
            scales |= {
                f"layers.{index}.self_attn.qkv_proj": 1 / std,
                f"layers.{index}.self_attn.o_proj": std[:, None],
                f"layers.{index}.mlp.gate_up_proj": rms / std,  # Its input has been normalized.
                f"layers.{index}.mlp.down_proj": std[:, None],
            }
        return scales

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        super().initialize(statistics, target_lm_head)
        if self.config.fc_bias:  # The first guesses are then centred on the features' mean.
            mean = statistics.features.mean(0)
            self.fc.bias.copy_(mean - self.fc.weight[:, len(mean) :] @ mean)

    def start_from(self, weights: Tensors, statistics: FeatureStatistics) -> None:
        """A bias that is dropped goes into the weights, as nearly as the features allow."""
        super().start_from(weights, statistics)
        if "fc.bias" in weights and not self.config.fc_bias:
            features = statistics.features.double()
            gram = features.T @ features
            ridge = _RIDGE * gram.diagonal().median() * torch.eye(len(gram))
            to_one = torch.linalg.solve(gram + ridge, features.sum(0))  # features @ to_one is 1.
            self.fc.weight[:, len(gram) :] += weights["fc.bias"].float().outer(to_one.float())

    @classmethod
    def changed_fields(
        cls, fields: Fields, *, rope_scaling: bool = True, fc_bias: bool = True
    ) -> Fields:
        fields = super().changed_fields(fields, rope_scaling=rope_scaling)
        return fields if fc_bias else fields | {"bias": False}

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        fc_bias: bool = True,
        num_layers: int | None = None,
    ) -> Fields:
        fields = layer_fields(target, intermediate_size, rope_scaling, num_layers)
        if draft_vocab_size:
            fields["draft_vocab_size"] = checked_draft_vocab_size(target, draft_vocab_size)
        return fields | {"bias": fc_bias, "qkv_bias": False}

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> Eagle1Config:
        sizes, qkv_bias = parse_sizes(fields, source), bool(fields.get("qkv_bias"))
        shape = replace(sizes["shape"], qkv_bias=qkv_bias, output_bias=False, mlp_bias=False)
        sizes |= {"shape": shape, "target_hidden_size": shape.hidden_size}
        return Eagle1Config(**sizes, fc_bias=bool(fields.get("bias", True)))
