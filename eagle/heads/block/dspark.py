"""DSpark adds a Markov head and a confidence head to DFlash.

The Markov head is a low-rank table of which token follows which. It makes a node's children depend
on the node's own token p, at the cost of one small product. DFlash guesses each level from one
*slot*, a place in its block of mask tokens. With h the state of that slot:

    logits = output_layer(h) + W2 W1[p]

The `gated` variant multiplies W1[p] by a gate that reads h. The `rnn` variant replaces it with the
output of a recurrent cell, which has read the whole path.

The confidence head predicts the chance that a slot's draft is accepted, as sigmoid(w . [h; W1[p]]).
Trees and schedules see that chance as a cap on the probability of the slot's best token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.drafter import Guess
from eagle.heads.base import Level
from eagle.heads.block.config import BlockConfig, BlockKeys, parse_block_config
from eagle.heads.block.dflash import DFlashHead, PathStep
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields, Tensors
from eagle.heads.validation import Count, Switch, must_be
from eagle.nn.architecture import Architecture
from eagle.nn.weights import NarrowEmbedding

_DEFAULT_MARKOV_RANK = 256
_INITIAL_EMBEDDING_STD = 0.1

MarkovType = Literal["vanilla", "gated", "rnn"]


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(BlockConfig):
    """The sizes of a DSpark head."""

    markov_rank: int
    """The width of the Markov head's embeddings. With 0, there is no Markov head."""
    markov_head_type: MarkovType
    """Whether the Markov head is the plain table, or has a gate or a recurrent cell."""
    enable_confidence_head: bool
    """Whether there is a confidence head."""
    confidence_head_with_markov: bool
    """Whether the confidence head's input also includes the previous token's Markov embedding."""


class _DSparkKeys(BlockKeys):
    """The keys of a DSpark head's config.json."""

    sample_from_anchor: Switch = True
    """Whether the root's slot drafts the first level."""
    markov_rank: Count = _DEFAULT_MARKOV_RANK
    """The width of the Markov head's embeddings. With 0, there is no Markov head."""
    markov_head_type: Annotated[MarkovType, must_be("vanilla, gated or rnn")] = "vanilla"
    """Whether the Markov head is the plain table, or has a gate or a recurrent cell."""
    enable_confidence_head: Switch = True
    """Whether there is a confidence head."""
    confidence_head_with_markov: Switch = True
    """Whether the confidence head's input also includes the previous token's Markov embedding."""


class _MarkovHead(nn.Module):
    """The low-rank bias on the logits, which depends on the previous token."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        rank = config.markov_rank
        hidden_size = config.shape.hidden_size
        self.markov_w1 = NarrowEmbedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)

        self.gate_proj: nn.Linear | None = None
        self.joint_proj: nn.Linear | None = None
        if config.markov_head_type == "gated":
            self.gate_proj = nn.Linear(hidden_size + rank, rank)
        elif config.markov_head_type == "rnn":
            self.joint_proj = nn.Linear(2 * rank + hidden_size, 3 * rank)

    def forward(self, slot: Tensor, previous: Tensor, path_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input [rows, nodes, rank] of `markov_w2`, and the new `path_state`.

        `previous` [rows, nodes] holds each node's token p. `path_state` is the state of the `rnn`
        variant's cell. The other variants return it unchanged.
        """
        embedded = self.markov_w1(previous).to(slot.dtype)
        slot = slot.expand(*previous.shape, -1)

        if self.gate_proj is not None:
            gate = self.gate_proj(torch.cat([slot, embedded], -1)).sigmoid()
            return gate * embedded, path_state

        if self.joint_proj is not None:
            projected = self.joint_proj(torch.cat([path_state, embedded, slot], -1))
            keep_gate, candidate, output = projected.chunk(3, -1)
            bias_input = output.tanh()
            # The gate is the share of the old state that is kept, as in a GRU.
            new_state = candidate.tanh().lerp(path_state, keep_gate.sigmoid())
            return bias_input, new_state

        return embedded, path_state


class _ConfidenceHead(nn.Module):
    """One linear layer, wrapped in a module so that its name matches published checkpoints."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        input_width = config.shape.hidden_size
        if config.confidence_head_with_markov:
            input_width += config.markov_rank
        self.proj = nn.Linear(input_width, 1)


class DSparkHead(DFlashHead):
    """DFlash with a Markov head and a confidence head, either of which may be left out."""

    Config = DSparkConfig
    drafter_name = "dspark"
    method = "dspark"
    own_keys = (
        "markov_rank",
        "markov_head_type",
        "enable_confidence_head",
        "confidence_head_with_markov",
    )

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = _MarkovHead(config) if config.markov_rank else None
        self.confidence_head = _ConfidenceHead(config) if config.enable_confidence_head else None

    def first_state(self, blocks: Tensor, roots: Tensor) -> Tensor:
        """Return the first state of the `rnn` variant's cell. The other variants keep no state.

        `blocks` [rows, blocks, slots, hidden] holds the slots' states, and `roots` [rows, blocks]
        the roots' tokens.
        """
        if self.markov_head is None or self.config.markov_head_type != "rnn":
            return super().first_state(blocks, roots)

        path_state = blocks.new_zeros(*roots.shape, self.config.markov_rank)
        root_slot_drafts = self.config.sample_from_anchor
        if not root_slot_drafts:
            # The cell takes a step on the root's slot too, although that slot drafts nothing.
            root_slots = blocks[:, :, 0]
            _, path_state = self.markov_head(root_slots, roots, path_state)
        return path_state

    def follow(self, slot: Tensor, step: PathStep, path_state: Tensor) -> tuple[Tensor, Tensor]:
        if self.markov_head is None:
            return super().follow(slot, step, path_state)
        return self.markov_head(slot, step.tokens, path_state)

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, bias_input: Tensor, ids: Tensor | None
    ) -> Guess:
        """Add the Markov head's term to the slot's logits, and cap the result by the confidence.

        `previous` [rows, nodes] holds each node's token p. `bias_input` is W1[p], or its `gated` or
        `rnn` variant. `ids` holds the target's token id for each logit, or is None if logit i
        belongs to token i.
        """
        if self.markov_head is not None:
            logits = logits + self.markov_head.markov_w2(bias_input)
        guess = super().guess(slot, logits, previous, bias_input, ids)
        if self.confidence_head is None:
            return guess

        # If the best token's probability is above the confidence, all tokens' probabilities shrink
        # by the factor that brings it down to the confidence.
        log_confidence = self.confidence(slot, previous).float().sigmoid().log()
        log_best = guess.log_probabilities.amax(-1, keepdim=True)
        log_factor = (log_confidence - log_best).clamp(max=0)
        return Guess(guess.log_probabilities + log_factor, ids)

    def confidence(self, slot: Tensor, previous: Tensor) -> Tensor:
        """Return the logit [rows, nodes, 1] of the chance that this slot's draft is accepted.

        `previous` [rows, nodes] holds each node's token p.
        """
        assert self.confidence_head is not None
        inputs = [slot.expand(*previous.shape, -1)]
        if self.markov_head is not None and self.config.confidence_head_with_markov:
            inputs.append(self.markov_head.markov_w1(previous).to(slot.dtype))
        return self.confidence_head.proj(torch.cat(inputs, -1))

    def bias_weight(self) -> Tensor | None:
        return None if self.markov_head is None else self.markov_head.markov_w2.weight

    def begin_training(self, *, confidence_weight: float = 0.0) -> None:
        """Train the confidence head only if its loss has a weight, and otherwise freeze it."""
        self._confidence_weight = confidence_weight
        if self.confidence_head is not None:
            self.reads_acceptance = confidence_weight > 0
            self.confidence_head.requires_grad_(self.reads_acceptance)

    def terms(self, level: Level) -> Tensors:
        """Return an extra loss: the confidence's cross-entropy against the chance of acceptance."""
        if level.acceptance is None:
            return {}
        # `level.state` holds the slot's state times `output_multiplier`, followed by the Markov
        # head's W1[p]. This recovers the slot's state.
        slots = level.state[:, : self.config.shape.hidden_size] / self.config.output_multiplier
        logits = self.confidence(slots, level.tokens)[:, 0].float()
        losses = F.binary_cross_entropy_with_logits(logits, level.acceptance, reduction="none")
        return {"confidence": self._confidence_weight * losses}

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        super().initialize(statistics, target_lm_head)
        if self.markov_head is not None:
            self.markov_head.markov_w1.weight.normal_(std=_INITIAL_EMBEDDING_STD)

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
        fields = super().new_fields(
            target,
            intermediate_size=intermediate_size,
            draft_vocab_size=draft_vocab_size,
            rope_scaling=rope_scaling,
            taps=taps,
            num_layers=num_layers,
            block_size=block_size,
        )
        fields["markov_rank"] = markov_rank if markov_rank else _DEFAULT_MARKOV_RANK
        fields["enable_confidence_head"] = confidence_weight != 0
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> DSparkConfig:
        keys = _DSparkKeys.read(fields, source)
        block = parse_block_config(keys, fields, source)
        return DSparkConfig(
            **vars(block),
            markov_rank=keys.markov_rank,
            markov_head_type=keys.markov_head_type,
            enable_confidence_head=keys.enable_confidence_head,
            confidence_head_with_markov=keys.confidence_head_with_markov,
        )
