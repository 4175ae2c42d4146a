"""Medusa (Cai et al., 2024): each level is a few residual blocks on the target's last state.

It reads Medusa's own layouts and vLLM's, and writes vLLM's (docs/interchange.md).
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.base import (
    Fields,
    HeadConfig,
    HeadFiles,
    Layout,
    Tensors,
    checked_draft_vocab_size,
    positive_integer,
    refuse_taps,
)
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.step_head import StepHead, matrix_shape, translate_names
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint
from eagle.options import MAX_LEVELS

_TOKEN_MAP = "token_map"  # It holds the target id of each logit.
_OUR_NAMES = {
    r"(\d+)\.(\d+)\.linear\.(weight|bias)": r"blocks.\1.layers.\2.\3",
    r"(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
    r"lm_head\.weight": "lm_heads.0.weight",
}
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
    def recognizes(cls, fields: Fields, tensors: Collection[str]) -> bool:
        return fields.get("model_type") == "medusa" or "medusa_num_heads" in fields

    @classmethod
    def read_layout(
        cls, fields: Fields, checkpoint: Checkpoint, source: str, taps: Sequence[int]
    ) -> Layout:
        """The sizes come from the tensors, because some published configs miscount the heads."""
        refuse_taps(taps, source)
        names = translate_names(checkpoint, _OUR_NAMES, source)
        shapes = {ours: checkpoint.shapes[stored] for ours, stored in names.items()}
        outputs, hidden = matrix_shape(shapes, "lm_heads.0.weight", source)
        levels = _count(shapes, r"(?:blocks|lm_heads)\.(\d+)\..*")
        tied = levels > _count(shapes, r"lm_heads\.(\d+)\..*") == 1 and (
            names["lm_heads.0.weight"].endswith("lm_head.weight") or fields.get("original_lm_head")
        )
        vocab, ids, rows = outputs, None, {}
        if _TOKEN_MAP in names:
            vocab = positive_integer(fields, "vocab_size", source)
            ids, order = _read_token_map(checkpoint.read(names.pop(_TOKEN_MAP)), vocab, source)
            # An output layer is stored either whole, or cut down in the order of the map.
            by_height = {vocab: ids, len(ids): order}
            layers = {name: shape for name, shape in shapes.items() if name.startswith("lm_heads.")}
            rows = {
                n: by_height[size[0]] for n, size in layers.items() if size and size[0] in by_height
            }
        config = MedusaConfig(
            vocab_size=vocab,
            target_hidden_size=hidden,
            draft_vocab_size=vocab if ids is None else len(ids),
            levels=levels,
            blocks=_count(shapes, r"blocks\.\d+\.layers\.(\d+)\..*"),
            bias=any(name.endswith(".bias") for name in shapes),
            tied=bool(tied),
        )
        return Layout(config.fields(), names, ids, rows)

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        if config.tied:
            weights = {n.replace("lm_heads.0.", "lm_head."): each for n, each in weights.items()}
        return weights | ({_TOKEN_MAP: vocabulary} if len(vocabulary) < config.vocab_size else {})

    @classmethod
    def export(cls, files: HeadFiles, engine: str, target: Architecture | None) -> HeadFiles:
        require(engine == "vllm", "of the engines that --to offers, only vllm runs a Medusa head")
        logging.getLogger(__name__).warning("0.32 is the last version of vLLM that runs Medusa")
        return files


def _read_token_map(stored: Tensor, vocab: int, source: str) -> tuple[Tensor, Tensor]:
    """Return the ids in ascending order, and the place of each in the stored map."""
    require(stored.dim() == 1, f"{source}: {_TOKEN_MAP} must be a list of token ids")
    ids, order = stored.long().sort()
    require(
        len(ids) and ids[0] >= 0 and ids[-1] < vocab and (ids.diff() > 0).all(),
        f"{source}: {_TOKEN_MAP} must hold distinct ids of the vocabulary",
    )
    return ids, order


def _count(shapes: Mapping[str, object], pattern: str) -> int:
    numbers = (int(match[1]) for name in shapes if (match := re.fullmatch(pattern, name)))
    return min(max(numbers, default=-1) + 1, MAX_LEVELS)
