"""P-EAGLE (arXiv 2602.01469) is EAGLE-3 with levels that do not wait for each other.

Level 0 is EAGLE-3's. A deeper level reads neither the token nor the state of the level above. It
reads the embedding of a mask token, and a learned vector m in place of the target's features:

    a_{t+1}     = decoder(e(x_{t+1}), W [low_t; middle_t; high_t])
    a_{t+1+k}   = decoder(e(mask), W m)        for each level k > 0

The levels differ by their positions, and each attends to the text and to the levels above it. No
level depends on a drafted token, so all the deeper levels run in one forward pass, and all the
nodes of a level share one guess.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import AliasChoices, Field, StrictInt
from torch import Tensor, nn

from eagle.core.drafter import Drafting, Guess
from eagle.core.tree_mask import TreeMask
from eagle.errors import require
from eagle.heads.base import HeadDrafter, Layer
from eagle.heads.eagle.base import EagleDrafting
from eagle.heads.eagle.eagle3 import Eagle3Config, Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields, Tensors, vocabulary_maps
from eagle.heads.validation import ConfigKeys, PositiveInteger, must_be
from eagle.nn.architecture import Architecture
from eagle.options import MAX_LEVELS

MASK_HIDDEN = "mask_hidden"
"""The name of the tensor m, by which a P-EAGLE head is recognized."""
LEVELS_KEY = "num_depths"
DEFAULT_LEVELS = 8


@dataclass(frozen=True, kw_only=True)
class PEagleConfig(Eagle3Config):
    """The config of a `PEagleHead`."""

    levels: int
    """The number of levels that the head drafts."""
    mask_token_id: int
    """The token whose embedding every level after the first reads."""


class _PEagleKeys(ConfigKeys):
    """The keys of config.json that P-EAGLE adds to EAGLE-3's."""

    mask_token_id: Annotated[StrictInt, must_be("a token of the vocabulary")] = Field(
        validation_alias=AliasChoices("mask_token_id", "pard_token", "ptd_token_id")
    )
    """The token whose embedding the deeper levels read. vLLM knows it by three names."""
    num_depths: PositiveInteger = DEFAULT_LEVELS
    """The number of levels that the head was trained for."""


class PEagleHead(Eagle3Head):
    """The head of P-EAGLE, which drafts all the levels after the first in one pass."""

    Config = PEagleConfig
    drafter_name = "peagle"
    # The head has many levels, so training bounds its memory by drafting from `--anchors` columns.
    draws_anchors = True

    def __init__(self, config: PEagleConfig) -> None:
        super().__init__(config)
        assert self.fc is not None
        self.mask_hidden = nn.Parameter(torch.zeros(1, 1, self.fc.in_features))
        # `read_embeddings` replaces these zeros before the head is trained or drafts.
        self._mask_embedding = torch.zeros(config.embedding_size, device="cpu")

    def read_embeddings(self, embed: Layer) -> None:
        self._mask_embedding = embed(torch.tensor(self.config.mask_token_id))

    def masks(self, rows: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the embeddings and the states that deeper levels read: [rows, count, width]."""
        # `project` expects the target's last hidden state after the taps, and ignores it.
        state = self.project(F.pad(self.mask_hidden, (0, self.config.target_hidden_size)))
        embedding = self._mask_embedding.to(state)
        return embedding.repeat(rows, count, 1), state.repeat(rows, count, 1)

    def inputs_below_root(self, embeddings: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        rows, num_drafts, _ = state.shape
        return self.masks(rows, num_drafts)

    def start_drafting(self, drafter: HeadDrafter, rows: int, capacity: int) -> Drafting:
        return ParallelDrafting(self, drafter, drafter.new_cache(rows))

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Initialize as EAGLE-3 does, and start m at the mean of the taps' states."""
        super().initialize(statistics, target_lm_head)
        tap_states = statistics.features[:, : -self.config.target_hidden_size]
        self.mask_hidden.copy_(tap_states.mean(0))

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        taps: Sequence[int] = (),
        fc_norm: bool = False,
        norm_output: bool = False,
        num_layers: int | None = None,
        unroll: int = DEFAULT_LEVELS,
    ) -> Fields:
        require(not norm_output, "--norm-output does not apply to --head peagle")
        require(unroll > 1, "--head peagle needs an --unroll of at least 2")
        fields = super().new_fields(
            target,
            intermediate_size=intermediate_size,
            draft_vocab_size=draft_vocab_size,
            rope_scaling=rope_scaling,
            taps=taps,
            fc_norm=fc_norm,
            num_layers=num_layers,
        )
        fields[LEVELS_KEY] = unroll
        # Any token can serve as the mask, because m sets the deeper levels apart from the text.
        fields["mask_token_id"] = target.vocab_size - 1
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> PEagleConfig:
        # EAGLE-3's parser refuses a config that asks for parallel drafting, so the key is cleared.
        eagle3 = super().parse_config(fields | {"parallel_drafting": None}, source)
        keys = _PEagleKeys.read(fields, source)
        require(eagle3.taps != (), f"{source}: a P-EAGLE head needs taps")
        require(
            0 <= keys.mask_token_id < eagle3.vocab_size,
            f"{source}: mask_token_id must be a token of the vocabulary",
        )
        require(
            keys.num_depths <= MAX_LEVELS, f"{source}: a head drafts at most {MAX_LEVELS} levels"
        )
        require(
            all(window is None or window >= keys.num_depths for window in eagle3.shape.windows),
            f"{source}: sliding_window must be at least the number of levels",
        )
        values: Fields = vars(eagle3) | {
            "levels": keys.num_depths,
            "mask_token_id": keys.mask_token_id,
        }
        return PEagleConfig(**values)

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Return the tensors under speculators' names, in which the first layer is `layers.0`."""
        return weights | vocabulary_maps(vocabulary, config.vocab_size)


class ParallelDrafting(EagleDrafting):
    """A P-EAGLE head's state for one batch. It keeps the text's cache as EAGLE's drafting does."""

    _head: PEagleHead
    _num_nodes: int
    """The number of nodes in the frontier."""
    _deeper_guesses: Guess | None
    """This round's guess [rows, levels - 1, vocab] for each level after the first, once made."""

    def start_at(self, states: Tensor) -> None:
        self.states = states
        self._depth = 0
        self._num_nodes = 1
        self._deeper_guesses = None

    def scratch(self, expansions: int) -> int:
        """Return the number of masks, which is all the scratch space that any tree needs."""
        return int(self._head.config.levels) - 1

    def guess(self) -> Guess:
        if self._depth == 0:
            return super().guess()
        if self._depth >= self._head.config.levels:
            # The tree is deeper than the head, so no token gets any probability.
            shape = (len(self.states), self._num_nodes, 1)
            return Guess(self.states.new_full(shape, -torch.inf, dtype=torch.float32))

        if self._deeper_guesses is None:
            self._deeper_guesses = self._run_masks()
        of_level = self._deeper_guesses.log_probabilities[:, self._depth - 1, None]
        return Guess(of_level.expand(-1, self._num_nodes, -1), self._deeper_guesses.tokens)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._depth += 1
        self._num_nodes = tokens.shape[1]

    def _run_masks(self) -> Guess:
        """Run all the levels after the first, as a chain that continues each row's text."""
        rows = len(self.states)
        num_masks = self._head.config.levels - 1
        embeddings, states = self._head.masks(rows, num_masks)
        attend = self.cache.attention(TreeMask.causal(rows, num_masks, states.device))
        return self._drafter.guess(self._head.readout(self._head(embeddings, states, attend)))
