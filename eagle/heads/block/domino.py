"""Domino (arXiv 2605.29707) corrects DFlash's logits with a GRU that has read the drafted tokens.

DFlash guesses each level from one *slot*, a place in its block of mask tokens, so no level knows
which tokens were drafted above it. Domino's GRU reads the embeddings along a node's path, starting
with the root's. With h the slot's state and g the GRU's:

    logits = output_layer(h) + W2 SiLU(W1 [h; g])

The first term is called the *base logits*. Training starts on them alone, so that the correction
cannot take over the work of the block. Their share of the loss then falls to 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.drafter import Guess
from eagle.heads.block.config import BlockConfig, BlockKeys, parse_block_config
from eagle.heads.block.dflash import DFlashHead, PathStep
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields
from eagle.heads.validation import Count, PositiveInteger, Switch
from eagle.nn.architecture import Architecture

_DEFAULT_GRU_WIDTH = 1024
_DEFAULT_CORRECTION_WIDTH = 256


@dataclass(frozen=True, kw_only=True)
class DominoConfig(BlockConfig):
    """The sizes of a Domino head."""

    gru_hidden_dim: int
    """The width of the GRU's state."""
    emb_dim: int
    """The width between W1 and W2."""
    pure_draft_prefix_len: int
    """The number of levels, from the first on, that use the base logits without a correction."""


class _DominoKeys(BlockKeys):
    """The keys of a Domino head's config.json."""

    sample_from_anchor: Switch = True
    """Whether the root's slot drafts the first level."""
    gru_hidden_dim: PositiveInteger
    """The width of the GRU's state."""
    emb_dim: PositiveInteger
    """The width between the two layers of the correction."""
    pure_draft_prefix_len: Count = 1
    """The number of levels, from the first on, that get no correction."""


class _GruCell(nn.Module):
    """One step of a GRU without biases. The weights are named and laid out as `nn.GRU`'s are."""

    def __init__(self, input_size: int, state_size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(state_size)
        # Each matrix holds the rows of the reset gate, the update gate and the candidate state.
        input_weight = torch.empty(3 * state_size, input_size).uniform_(-bound, bound)
        state_weight = torch.empty(3 * state_size, state_size).uniform_(-bound, bound)
        self.weight_ih_l0 = nn.Parameter(input_weight)
        self.weight_hh_l0 = nn.Parameter(state_weight)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        input_reset, input_update, input_new = F.linear(inputs, self.weight_ih_l0).chunk(3, -1)
        state_reset, state_update, state_new = F.linear(state, self.weight_hh_l0).chunk(3, -1)
        reset_gate = (input_reset + state_reset).sigmoid()
        kept_share = (input_update + state_update).sigmoid()
        candidate = (input_new + reset_gate * state_new).tanh()
        return candidate.lerp(state, kept_share)


class DominoHead(DFlashHead):
    """DFlash with a correction that depends on the whole path above a node."""

    Config = DominoConfig
    drafter_name = "domino"
    method = "domino"
    own_keys = ("gru_hidden_dim", "emb_dim", "pure_draft_prefix_len")
    reads_path_embeddings = True

    def __init__(self, config: DominoConfig) -> None:
        super().__init__(config)
        hidden_size = config.shape.hidden_size
        self.prefix_gru = _GruCell(hidden_size, config.gru_hidden_dim)
        self.embed_proj: Any = nn.Sequential(
            nn.Linear(hidden_size + config.gru_hidden_dim, config.emb_dim, bias=False),
            nn.SiLU(),
            nn.Linear(config.emb_dim, config.draft_vocab_size, bias=False),
        )
        self._base_loss_span = 0.0

    def first_state(self, blocks: Tensor, roots: Tensor) -> Tensor:
        return blocks.new_zeros(*roots.shape, self.config.gru_hidden_dim)

    def follow(self, slot: Tensor, step: PathStep, path_state: Tensor) -> tuple[Tensor, Tensor]:
        """Let the GRU read the step's tokens. Return SiLU(W1 [h; g]), and the GRU's new state g."""
        assert step.embeddings is not None
        embeddings = step.embeddings * self.config.input_embedding_scale
        gru_state = self.prefix_gru(embeddings, path_state)

        first_layer, activation, _ = self.embed_proj
        slot = slot.expand(*step.tokens.shape, -1)
        bias_input = activation(first_layer(torch.cat([slot, gru_state], -1)))
        # Multiplying by 0 keeps the weights in autograd's graph, as distributed training needs.
        is_corrected = step.level >= self.config.pure_draft_prefix_len
        return bias_input * is_corrected, gru_state

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, bias_input: Tensor, ids: Tensor | None
    ) -> Guess:
        """Add each node's correction to the base logits, which all the nodes of a level share."""
        corrected_logits = logits + self.embed_proj[-1](bias_input)
        return super().guess(slot, corrected_logits, previous, bias_input, ids)

    def bias_weight(self) -> Tensor:
        return self.embed_proj[-1].weight

    def begin_training(self, *, base_loss_span: float | None = None) -> None:
        self._base_loss_span = base_loss_span or 0.0

    def bias_loss_weights(self, progress: float) -> tuple[float, float]:
        """Move the loss linearly from the base logits to the corrected ones."""
        if progress >= self._base_loss_span:
            return 1.0, 0.0
        corrected_share = progress / self._base_loss_span
        return corrected_share, 1 - corrected_share

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Initialize as DFlash does. The correction starts with no effect."""
        super().initialize(statistics, target_lm_head)
        self.bias_weight().zero_()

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
        gru_hidden_dim: int | None = None,
        emb_dim: int | None = None,
    ) -> Fields:
        fields = super().new_fields(
            target,
            intermediate_size=intermediate_size,
            draft_vocab_size=draft_vocab_size,
            rope_scaling=rope_scaling,
            taps=taps,
            num_layers=num_layers,
            block_size=block_size,
        )
        fields["gru_hidden_dim"] = gru_hidden_dim or min(_DEFAULT_GRU_WIDTH, target.hidden_size)
        fields["emb_dim"] = emb_dim or _DEFAULT_CORRECTION_WIDTH
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> DominoConfig:
        keys = _DominoKeys.read(fields, source)
        block = parse_block_config(keys, fields, source)
        return DominoConfig(
            **vars(block),
            gru_hidden_dim=keys.gru_hidden_dim,
            emb_dim=keys.emb_dim,
            pure_draft_prefix_len=keys.pure_draft_prefix_len,
        )
