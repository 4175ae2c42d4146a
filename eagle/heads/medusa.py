"""Medusa (Cai et al., 2024) guesses every level from the target's last hidden state alone.

Level k has its own residual blocks and output layer. With h the last hidden state, and one block:

    logits_k = W_k (h + SiLU(A_k h + b_k))

No level reads the tokens before it. So a level costs the same for any number of nodes, but its
guess cannot depend on which tokens were drafted above it.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from eagle.heads.config import HeadConfig, checked_draft_vocab_size
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.files import Fields, Tensors
from eagle.heads.step_head import StepHead
from eagle.heads.validation import Count, PositiveInteger, Switch, checked_values
from eagle.nn.architecture import Architecture

TOKEN_MAP = "token_map"
"""The name of the tensor in which vLLM's layout lists the target id of each logit."""

# Each field of `MedusaConfig` is stored under vLLM's key for it.
_JSON_KEYS = {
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
    """The sizes of a Medusa head."""

    levels: PositiveInteger
    """The number of levels, which the paper calls heads."""
    blocks: Count = 1
    """The number of residual blocks in each level."""
    bias: Switch = True
    """Whether the linear layer of each block has a bias."""
    tied: Switch = False
    """Whether all levels share one output layer."""

    @property
    def intermediate_size(self) -> int:
        """The width of a residual block. Fine-tuning checks --intermediate-size against it."""
        return self.target_hidden_size

    @property
    def num_layers(self) -> int:
        """The number of residual blocks in each level, which --num-layers sets."""
        return self.blocks

    def fields(self) -> Fields:
        """Return this config as a config.json in vLLM's layout."""
        sizes = {key: getattr(self, name) for name, key in _JSON_KEYS.items()}
        return {"architectures": ["MedusaModel"], "model_type": "medusa", **sizes}


class _ResidualBlocks(nn.Module):
    """The residual blocks of one level."""

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        width = config.target_hidden_size
        self.layers = nn.ModuleList(
            nn.Linear(width, width, bias=config.bias) for _ in range(config.blocks)
        )
        # With zero weights a block changes nothing, so each level starts with the target's guess.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, state: Tensor) -> Tensor:
        for layer in self.layers:
            state = state + F.silu(layer(state))
        return state


class MedusaHead(StepHead):
    """Medusa as a `StepHead`. The state never changes, and `readout` runs each level's blocks."""

    Config = MedusaConfig
    compiles_levels = True
    drafter_name = "medusa"
    feature_weight = None  # The head does not predict hidden states, so it has no loss on them.
    reads_tokens = False
    packs_linear_layers = True

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__(config)
        num_output_layers = 1 if config.tied else config.levels
        self.lm_heads = nn.ModuleList(
            nn.Linear(config.target_hidden_size, config.draft_vocab_size, bias=False)
            for _ in range(num_output_layers)
        )
        self.blocks = nn.ModuleList(_ResidualBlocks(config) for _ in range(config.levels))

    def forward(self, tokens: Tensor, embeddings: Tensor, state: Tensor, level: int) -> Tensor:
        """Pass the target's last hidden state on unchanged, because every level reads it."""
        return state

    def readout(self, state: Tensor, level: int) -> Tensor:
        return self.blocks[level](state)

    def output_layers(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.lm_heads))

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return factors that match each block's input and output to the features' magnitude."""
        # A weight is [outputs, inputs]. Its inputs are brought to magnitude 1, and its outputs to
        # the size by which the features vary.
        input_scale = channel_rms(statistics.features)
        output_scale = statistics.std[:, None]
        factor = output_scale / input_scale
        modules = self.blocks.named_modules(prefix="blocks")
        return {path: factor for path, module in modules if isinstance(module, nn.Linear)}

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        unroll: int = 3,
        draft_vocab_size: int | None = None,
        num_layers: int | None = None,
    ) -> Fields:
        config = MedusaConfig(
            vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            draft_vocab_size=checked_draft_vocab_size(target, draft_vocab_size),
            levels=unroll,
            blocks=num_layers if num_layers else 1,
        )
        return config.fields()

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MedusaConfig:
        return MedusaConfig(**checked_values(MedusaConfig, fields, source, _JSON_KEYS))

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Return the tensors under vLLM's names.

        vLLM calls a shared output layer `lm_head`. If the head drafts only some tokens, vLLM
        expects their ids in the tensor `TOKEN_MAP`.
        """
        tensors = {}
        for name, weight in weights.items():
            stored_name = name.replace("lm_heads.0.", "lm_head.") if config.tied else name
            tensors[stored_name] = weight
        if len(vocabulary) < config.vocab_size:
            tensors[TOKEN_MAP] = vocabulary
        return tensors
