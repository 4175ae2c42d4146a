"""The MLP speculator (Wertheimer et al., 2024): each level mixes the last token into the state."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads.base import (
    Fields,
    HeadConfig,
    Tensors,
    of_level,
)
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.step_head import StepHead
from eagle.nn.architecture import Architecture
from eagle.nn.weights import NarrowEmbedding

_EPS = 1e-6
_KEYS = {  # Each field of the config, and its key in config.json.
    "vocab_size": "vocab_size",
    "draft_vocab_size": "vocab_size",
    "target_hidden_size": "emb_dim",
    "intermediate_size": "inner_dim",
    "levels": "n_predict",
    "tied": "tie_weights",
    "scale_input": "scale_input",
}


@dataclass(frozen=True, kw_only=True)
class MlpConfig(HeadConfig):
    levels: int
    intermediate_size: int  # The width of the state.
    tied: bool = True  # The levels share their weights.
    scale_input: bool = True  # The target's state is normalized first.

    def fields(self) -> Fields:
        return {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "top_k_tokens_per_head": [1] * self.levels,
            **{key: getattr(self, name) for name, key in _KEYS.items()},
        }


class _NormWithBias(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, state: Tensor) -> Tensor:
        return F.rms_norm(state, self.weight.shape, self.weight, _EPS) + self.bias


class MlpHead(StepHead):
    Config = MlpConfig
    drafter_name, feature_weight, packs_linear_layers = "mlp", None, True

    def __init__(self, config: MlpConfig) -> None:
        super().__init__(config)
        width, copies = config.intermediate_size, range(1 if config.tied else config.levels)
        self.lm_heads = nn.ModuleList(nn.Linear(width, config.vocab_size, False) for _ in copies)
        # Tied levels share everything but the first projection, which reads the target's state.
        projections = min(2, config.levels) if config.tied else config.levels
        self.proj = nn.ModuleList(
            nn.Linear(width if level else config.target_hidden_size, width, bias=False)
            for level in range(projections)
        )
        self.emb = nn.ModuleList(NarrowEmbedding(config.vocab_size, width) for _ in copies)
        self.ln = nn.ModuleList(_NormWithBias(width) for _ in copies)
        for layer in (*self.proj, *self.emb):
            nn.init.normal_(layer.weight, std=width**-0.5)
        # With this weighting, the target's state still has half of the variance at the last level.
        kept = 0.5 ** (0.5 / config.levels)
        self._token_weight = math.sqrt((1 - kept**2) * width / 2) / kept

    def project(self, features: Tensor) -> Tensor:
        if not self.config.scale_input:
            return features
        return F.rms_norm(features, features.shape[-1:], eps=_EPS) / math.sqrt(2)

    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        own_embeddings = of_level(self.emb, level)(tokens).to(state.dtype)
        mixed = of_level(self.proj, level)(state) + self._token_weight * own_embeddings
        return F.gelu(of_level(self.ln, level)(mixed))

    def output_layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.lm_heads))

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        return statistics.last_state_rms(self.config.target_hidden_size)

    @classmethod
    def new_fields(  # type: ignore[override]
        cls, target: Architecture, *, unroll: int = 3, intermediate_size: int | None = None
    ) -> Fields:
        """The published layout has no draft vocabulary, so this head drafts every token."""
        return MlpConfig(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=target.vocab_size,
            levels=unroll,
            intermediate_size=intermediate_size or target.hidden_size,
        ).fields()

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MlpConfig:
        return MlpConfig(**{name: fields[key] for name, key in _KEYS.items()})

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        return {name.replace("lm_heads.", "head."): each for name, each in weights.items()}
