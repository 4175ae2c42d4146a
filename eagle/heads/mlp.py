"""The MLP speculator (Wertheimer et al., 2024) mixes each drafted token into a running state.

The state starts as the target's last hidden state. Level k reads the token x_k, with an embedding
table E of the head's own:

    s_k = GELU(norm(P_k s_{k-1} + c * E_k[x_k]))
    logits_k = W_k s_k

The constant c sets how quickly the tokens replace the target's state. Unlike in Medusa, a node's
guess depends on the path above it.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads.base import of_level
from eagle.heads.config import HeadConfig
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields, Tensors
from eagle.heads.step_head import StepHead
from eagle.heads.validation import PositiveInteger, Switch, checked_values
from eagle.nn.architecture import Architecture
from eagle.nn.weights import NarrowEmbedding

_NORM_EPS = 1e-6

# Each field of `MlpConfig` is stored under the published layout's key for it.
_JSON_KEYS = {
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
    """The sizes of an MLP speculator."""

    levels: PositiveInteger
    """The number of levels that the head drafts."""
    intermediate_size: PositiveInteger
    """The width of the head's state."""
    tied: Switch = True
    """Whether the levels share their weights, except for level 0's projection."""
    scale_input: Switch = True
    """Whether the target's last hidden state is normalized before level 0 reads it."""

    def fields(self) -> Fields:
        """Return this config as a config.json in the published layout, which vLLM reads."""
        sizes = {key: getattr(self, name) for name, key in _JSON_KEYS.items()}
        return {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "top_k_tokens_per_head": [1] * self.levels,
            **sizes,
        }


class _NormWithBias(nn.Module):
    """An RMS norm that also adds a learned bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, state: Tensor) -> Tensor:
        return F.rms_norm(state, self.weight.shape, self.weight, _NORM_EPS) + self.bias


class MlpHead(StepHead):
    """The MLP speculator. Its layers have the names that published checkpoints use."""

    Config = MlpConfig
    compiles_levels = True
    drafter_name = "mlp"
    feature_weight = None  # The head does not predict hidden states, so it has no loss on them.
    packs_linear_layers = True

    def __init__(self, config: MlpConfig) -> None:
        super().__init__(config)
        width = config.intermediate_size
        num_copies = 1 if config.tied else config.levels
        # Level 0 projects the target's state, while deeper levels project the head's state. So even
        # a tied head needs two projections.
        num_projections = min(2, config.levels) if config.tied else config.levels
        input_widths = [config.target_hidden_size] + [width] * (num_projections - 1)

        self.lm_heads = nn.ModuleList(
            nn.Linear(width, config.vocab_size, bias=False) for _ in range(num_copies)
        )
        self.proj = nn.ModuleList(
            nn.Linear(input_width, width, bias=False) for input_width in input_widths
        )
        self.emb = nn.ModuleList(
            NarrowEmbedding(config.vocab_size, width) for _ in range(num_copies)
        )
        self.ln = nn.ModuleList(_NormWithBias(width) for _ in range(num_copies))
        for layer in (*self.proj, *self.emb):
            nn.init.normal_(layer.weight, std=width**-0.5)

        # In the published formula, each level multiplies the state by `state_weight`. That weight
        # is chosen so that half of the last level's variance still comes from the target.
        state_weight = 0.5 ** (0.5 / config.levels)
        token_share_of_variance = 1 - state_weight**2
        # An embedding starts with a variance of 1 / width, whereas `project` normalizes the state
        # to a variance of 1/2. The factor `width / 2` makes the two variances equal.
        published_token_weight = math.sqrt(token_share_of_variance * width / 2)
        # The norm cancels any common factor. So here the state is left unscaled, and the token's
        # weight is divided by `state_weight` instead.
        self._token_weight = published_token_weight / state_weight

    def project(self, features: Tensor) -> Tensor:
        """Normalize the target's last hidden state to a mean square of 1/2, if the config asks."""
        if not self.config.scale_input:
            return features
        return F.rms_norm(features, features.shape[-1:], eps=_NORM_EPS) / math.sqrt(2)

    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        """Mix `tokens` into the state. The head has its own table, and ignores `embeddings`."""
        embed = of_level(self.emb, level)
        projection = of_level(self.proj, level)
        norm = of_level(self.ln, level)

        token_embeddings = embed(tokens).to(state.dtype)
        mixed = projection(state) + self._token_weight * token_embeddings
        return F.gelu(norm(mixed))

    def output_layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.lm_heads))

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        return statistics.last_state_rms(self.config.target_hidden_size)

    @classmethod
    def new_fields(  # type: ignore[override]
        cls, target: Architecture, *, unroll: int = 3, intermediate_size: int | None = None
    ) -> Fields:
        """Return a new head's config.json. The published layout allows no draft vocabulary."""
        config = MlpConfig(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=target.vocab_size,
            levels=unroll,
            intermediate_size=intermediate_size if intermediate_size else target.hidden_size,
        )
        return config.fields()

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MlpConfig:
        return MlpConfig(**checked_values(MlpConfig, fields, source, _JSON_KEYS))

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Store the output layers as `head`, which is the published layout's name for them."""
        return {name.replace("lm_heads.", "head."): weight for name, weight in weights.items()}
