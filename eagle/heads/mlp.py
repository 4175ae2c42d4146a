"""The MLP speculator (Wertheimer et al., 2024): each level mixes the last token into the state.

It reads the published layouts, and writes vLLM's (docs/interchange.md).
"""

import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.base import (
    Fields,
    HeadConfig,
    HeadFiles,
    Layout,
    Tensors,
    of_level,
    positive_integer,
    refuse_taps,
)
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.step_head import StepHead, matrix_shape, translate_names
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.weights import NarrowEmbedding
from eagle.options import MAX_LEVELS

_EPS = 1e-6
_OUR_NAMES = {r"head\.(\d+)\.weight": r"lm_heads.\1.weight"}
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
    def recognizes(cls, fields: Fields, tensors: Collection[str]) -> bool:
        return fields.get("model_type") == "mlp_speculator"

    @classmethod
    def read_layout(
        cls, fields: Fields, checkpoint: Checkpoint, source: str, taps: Sequence[int]
    ) -> Layout:
        refuse_taps(taps, source)
        names = translate_names(checkpoint, _OUR_NAMES, source)
        levels, tied = positive_integer(fields, "n_predict", source), fields.get("tie_weights")
        require(levels <= MAX_LEVELS, f"{source}: n_predict must be at most {MAX_LEVELS}")
        if tied:  # A file may hold any one copy of a shared tensor, or all of its copies.
            copies, names = names, {}
            for ours in sorted(copies):
                first = "1" if ours.startswith("proj.") and ours != "proj.0.weight" else "0"
                names.setdefault(re.sub(r"\d+", first, ours, count=1), copies[ours])
        shapes = {ours: checkpoint.shapes[stored] for ours, stored in names.items()}
        vocab, width = matrix_shape(shapes, "lm_heads.0.weight", source)
        config = MlpConfig(
            vocab_size=vocab,
            target_hidden_size=matrix_shape(shapes, "proj.0.weight", source)[1],
            draft_vocab_size=vocab,
            levels=levels,
            intermediate_size=width,
            tied=bool(tied),
            scale_input=bool(fields.get("scale_input")),
        )
        return Layout(config.fields(), names)

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        return {name.replace("lm_heads.", "head."): each for name, each in weights.items()}

    @classmethod
    def export(cls, files: HeadFiles, engine: str, target: Architecture | None) -> HeadFiles:
        require(
            engine == "vllm", "of the engines that --to offers, only vllm runs an MLP speculator"
        )
        logging.getLogger(__name__).warning("0.9.2 is the last version of vLLM that runs this head")
        return files
