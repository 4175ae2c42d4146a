"""DSpark adds a Markov head to DFlash, so that a node's children depend on its own token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.drafter import Guess
from eagle.errors import require
from eagle.heads.base import Fields, Level, Tensors
from eagle.heads.block.config import BlockConfig, parse_block
from eagle.heads.block.dflash import DFlashHead
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.nn.architecture import Architecture
from eagle.nn.weights import NarrowEmbedding

_MARKOV_TYPES = ("vanilla", "gated", "rnn")
_FIRST_SCALE = 0.1  # The standard deviation of new Markov embeddings.


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(BlockConfig):
    markov_rank: int  # 0 leaves the Markov head out.
    markov_head_type: str
    enable_confidence_head: bool
    confidence_head_with_markov: bool


class _MarkovHead(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        rank, hidden, kind = config.markov_rank, config.shape.hidden_size, config.markov_head_type
        self.markov_w1 = NarrowEmbedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)
        self.gate_proj = nn.Linear(hidden + rank, rank) if kind == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank) if kind == "rnn" else None

    def forward(self, slot: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        embedded, slot = self.markov_w1(previous).to(slot.dtype), slot.expand(*previous.shape, -1)
        if self.gate_proj:
            return self.gate_proj(torch.cat([slot, embedded], -1)).sigmoid() * embedded, state
        if self.joint_proj:
            kept, new, output = self.joint_proj(torch.cat([state, embedded, slot], -1)).chunk(3, -1)
            return output.tanh(), new.tanh().lerp(state, kept.sigmoid())
        return embedded, state


class _ConfidenceHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 1)


class DSparkHead(DFlashHead):
    Config = DSparkConfig
    drafter_name = method = "dspark"
    own_keys: ClassVar[Fields] = {
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = _MarkovHead(config) if config.markov_rank else None
        width = config.shape.hidden_size + config.markov_rank * config.confidence_head_with_markov
        self.confidence_head = _ConfidenceHead(width) if config.enable_confidence_head else None

    def first_state(self, blocks: Tensor, roots: Tensor) -> Tensor:
        if not (self.markov_head and self.markov_head.joint_proj):
            return super().first_state(blocks, roots)
        state = blocks.new_zeros(*roots.shape, self.config.markov_rank)
        # The recurrence also reads the root's slot where that slot drafts nothing.
        return (
            state
            if self.config.sample_from_anchor
            else self.follow(blocks[:, :, 0], roots, state)[1]
        )

    def follow(self, slot: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.markov_head(slot, previous, state) if self.markov_head else (state, state)

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, extra: Tensor, ids: Tensor | None
    ) -> Guess:
        """The confidence head caps the best token's probability, and the others shrink with it."""
        logits = logits + self.markov_head.markov_w2(extra) if self.markov_head else logits
        scores = super().guess(slot, logits, previous, extra, ids).log_probabilities
        if self.confidence_head:
            confidence = self.confidence(slot, previous).float().sigmoid().log()
            scores = scores + (confidence - scores.amax(-1, keepdim=True)).clamp(max=0)
        return Guess(scores, ids)

    def confidence(self, slot: Tensor, previous: Tensor) -> Tensor:
        """Return the logit [rows, n, 1] of the chance that this slot's draft is accepted."""
        assert self.confidence_head
        inputs = [slot.expand(*previous.shape, -1)]
        if self.markov_head and self.config.confidence_head_with_markov:
            inputs.append(self.markov_head.markov_w1(previous).to(slot.dtype))
        return self.confidence_head.proj(torch.cat(inputs, -1))

    def begin_training(self, *, confidence_weight: float = 0.0) -> None:
        self._confidence_weight = confidence_weight
        if self.confidence_head:
            self.reads_acceptance = confidence_weight > 0
            self.confidence_head.requires_grad_(self.reads_acceptance)

    def terms(self, level: Level) -> Tensors:
        if level.acceptance is None:
            return {}
        slots = level.state[:, : self.config.shape.hidden_size] / self.config.output_multiplier
        logits = self.confidence(slots, level.tokens)[:, 0].float()
        errors = F.binary_cross_entropy_with_logits(logits, level.acceptance, reduction="none")
        return {"confidence": self._confidence_weight * errors}

    def bias_weight(self) -> Tensor | None:
        return self.markov_head.markov_w2.weight if self.markov_head else None

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        super().initialize(statistics, target_lm_head)
        if self.markov_head:
            self.markov_head.markov_w1.weight.normal_(std=_FIRST_SCALE)

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        taps: Sequence[int] = (),
        num_layers: int | None = None,
        block_size: int | None = None,
        markov_rank: int | None = None,
        confidence_weight: float | None = None,
    ) -> Fields:
        sizes: dict[str, Any] = {"intermediate_size": intermediate_size, "num_layers": num_layers}
        sizes |= {"draft_vocab_size": draft_vocab_size, "block_size": block_size}
        fields = super().new_fields(target, rope_scaling=rope_scaling, taps=taps, **sizes)
        rank = markov_rank or cls.own_keys["markov_rank"]
        return fields | {"markov_rank": rank, "enable_confidence_head": confidence_weight != 0}

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> DSparkConfig:
        own: Fields = {key: fields.get(key, default) for key, default in cls.own_keys.items()}
        require(
            type(own["markov_rank"]) is int
            and own["markov_rank"] >= 0
            and own["markov_head_type"] in _MARKOV_TYPES,
            f"{source}: markov_rank must be 0 or more, and markov_head_type vanilla, gated or rnn",
        )
        return DSparkConfig(
            **parse_block(fields, source, from_anchor=True, non_causal=False), **own
        )
