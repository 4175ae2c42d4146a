"""Medusa (Cai et al., 2024): each level is a few residual blocks on the target's last state."""

from dataclasses import dataclass
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads.base import (
    Fields,
    HeadConfig,
    Tensors,
    checked_draft_vocab_size,
)
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.step_head import StepHead
from eagle.nn.architecture import Architecture

TOKEN_MAP = "token_map"  # It holds the target id of each logit.
_KEYS = {  # Each field of the config, and its key in config.json.
    "vocab_size": "vocab_size",
    "draft_vocab_size": "truncated_vocab_size",
    "target_hidden_size": "hidden_size",
    "levels": "num_heads",
    "blocks": "num_hidden_layers",
    "bias": "medusa_fc_bias",
    "tied": "original_lm_head",
}


@dataclass(frozen=True, kw_only=True)
class MedusaConfig(HeadConfig):
    levels: int
    blocks: int = 1  # The residual blocks in each level.
    bias: bool = True
    tied: bool = False  # The levels share one output layer.

    @property
    def intermediate_size(self) -> int:
        return self.target_hidden_size

    @property
    def num_layers(self) -> int:
        return self.blocks

    def fields(self) -> Fields:
        own = {key: getattr(self, name) for name, key in _KEYS.items()}
        return {"architectures": ["MedusaModel"], "model_type": "medusa", **own}


class _Blocks(nn.Module):
    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        width = config.target_hidden_size
        self.layers = nn.ModuleList(
            nn.Linear(width, width, bias=config.bias) for _ in range(config.blocks)
        )
        for parameter in self.parameters():  # Each level then starts with the target's own guess.
            nn.init.zeros_(parameter)

    def forward(self, state: Tensor) -> Tensor:
        for layer in self.layers:
            state = state + F.silu(layer(state))
        return state


class MedusaHead(StepHead):
    Config = MedusaConfig
    drafter_name, feature_weight = "medusa", None
    reads_tokens, packs_linear_layers = False, True

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__(config)
        self.lm_heads = nn.ModuleList(
            nn.Linear(config.target_hidden_size, config.draft_vocab_size, bias=False)
            for _ in range(1 if config.tied else config.levels)
        )
        self.blocks = nn.ModuleList(_Blocks(config) for _ in range(config.levels))

    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        return state

    def readout(self, state: Tensor, level: int) -> Tensor:
        return self.blocks[level](state)

    def output_layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.lm_heads))

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        modules = self.blocks.named_modules(prefix="blocks")
        layers = (name for name, module in modules if isinstance(module, nn.Linear))
        return dict.fromkeys(layers, statistics.std[:, None] / channel_rms(statistics.features))

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        unroll: int = 3,
        draft_vocab_size: int | None = None,
        num_layers: int | None = None,
    ) -> Fields:
        return MedusaConfig(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=checked_draft_vocab_size(target, draft_vocab_size),
            levels=unroll,
            blocks=num_layers or 1,
        ).fields()

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MedusaConfig:
        return MedusaConfig(**{name: fields[key] for name, key in _KEYS.items()})

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        if config.tied:
            weights = {n.replace("lm_heads.0.", "lm_head."): each for n, each in weights.items()}
        return weights | ({TOKEN_MAP: vocabulary} if len(vocabulary) < config.vocab_size else {})
