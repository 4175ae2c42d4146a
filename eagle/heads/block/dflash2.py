"""DFlash 2 adds two cheap parts to DFlash, so that neighbouring slots agree with each other.

A *slot* is one place in the block of mask tokens that DFlash drafts from. A short causal
convolution along the slots runs before and after each sublayer. Its kernel is a learned base plus a
term that depends on the slot.

A selector then rescores each slot's likeliest tokens, given the token before. With h the slot's
state, p the previous token, and two codebooks A and B that hold a vector for each token:

    score(x) = logit(x) + (A[p] * W h) . B[x]
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.drafter import Guess
from eagle.errors import require
from eagle.heads.block.config import BlockConfig, BlockKeys, parse_block_config
from eagle.heads.block.dflash import DFlashHead, PathStep
from eagle.heads.block.layer import Sublayer
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields
from eagle.heads.validation import PositiveInteger, Switch

_INITIAL_CODEBOOK_STD = 0.1


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(BlockConfig):
    """The sizes of a DFlash 2 head."""

    conv_kernel_size: int
    """The number of slots that a convolution covers: the slot itself and those before it."""
    conv_group_size: int
    """The number of channels that share the part of a kernel which depends on the slot."""
    selector_rank: int
    """The width of the selector's codebooks."""
    selector_top_k: int
    """The number of each slot's likeliest tokens that the selector rescores."""


class _DFlash2Keys(BlockKeys):
    """The keys of a DFlash 2 head's config.json."""

    sliding_window_non_causal: Switch = True
    """Whether a layer with a sliding window sees the whole block, if is_causal is not given."""
    conv_kernel_size: PositiveInteger = 2
    """The number of slots that a convolution covers."""
    conv_group_size: PositiveInteger = 16
    """The number of channels that share the part of a kernel which depends on the slot."""
    selector_rank: PositiveInteger = 256
    """The width of the selector's codebooks."""
    selector_top_k: PositiveInteger = 16
    """The number of each slot's likeliest tokens that the selector rescores."""


class _Convolution(nn.Module):
    """A pair of convolutions along the block, for a sublayer's input and for its output."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        hidden_size = config.shape.hidden_size
        self._block_size = config.block_size
        self._group_size = config.conv_group_size

        # The first axis holds the input's kernel and then the output's.
        self.base_kernel = nn.Parameter(torch.zeros(2, config.conv_kernel_size, hidden_size))
        # Each slot computes corrections to all of `base_kernel`. Every `_group_size` neighbouring
        # channels share one correction.
        num_corrections = self.base_kernel.numel() // self._group_size
        self.kernel_projection = nn.Linear(hidden_size, num_corrections, bias=False)

    def forward(self, hidden: Tensor, sublayer: Sublayer) -> Tensor:
        """Run `sublayer` between the two convolutions, whose kernels both depend on `hidden`.

        `hidden` and the result are [rows, slots, hidden].
        """
        corrections = self.kernel_projection(hidden).repeat_interleave(self._group_size, -1)
        # `kernels` is [rows, slots, 2, kernel_size, hidden]. Axis 2 picks one of the convolutions.
        kernels = self.base_kernel + corrections.unflatten(-1, self.base_kernel.shape)
        input_kernels, output_kernels = kernels.unbind(2)

        sublayer_output = sublayer(self._convolve(hidden, input_kernels))
        return self._convolve(sublayer_output, output_kernels)

    def _convolve(self, hidden: Tensor, kernels: Tensor) -> Tensor:
        """Convolve each channel of `hidden` [rows, slots, hidden] causally, within each block.

        `kernels` is [rows, slots, kernel_size, hidden]. Its entry j weighs the slot j places back.
        """
        blocks = hidden.unflatten(1, (-1, self._block_size))
        shifted = []
        for distance in range(kernels.shape[2]):
            with_zeros_in_front = F.pad(blocks, (0, 0, distance, 0))
            shifted.append(with_zeros_in_front[:, :, : self._block_size])

        neighbours = torch.stack(shifted, 3).flatten(1, 2)  # This has the shape of `kernels`.
        return (neighbours * kernels).sum(2)


class _Selector(nn.Module):
    """The weights that rescore a slot's candidates: A, B and W in this file's docstring."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        rank = config.selector_rank
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.hidden_projection = nn.Linear(config.shape.hidden_size, rank, bias=False)


class DFlash2Head(DFlashHead):
    """DFlash with convolutions along the block, and a selector among each slot's best tokens."""

    Config = DFlash2Config
    method = "dflash2"
    # A slot's candidates are picked by the raw logits, before the selector's bias is added.
    ranks_without_bias = True
    own_keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.attention_conv = _Convolution(config)
            layer.mlp_conv = _Convolution(config)
        self.candidate_selector = _Selector(config)

    def follow(self, slot: Tensor, step: PathStep, path_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return A[p] * W h for each token p of `step`, and `path_state` unchanged."""
        selector = self.candidate_selector
        query = selector.predecessor_codebook[step.tokens] * selector.hidden_projection(slot)
        return query, path_state

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, bias_input: Tensor, ids: Tensor | None
    ) -> Guess:
        """Take the slot's likeliest tokens, and rescore them for each node of the level.

        `bias_input` [rows, nodes, rank] is A[p] * W h, which `follow` has computed from `slot` and
        `previous`. `ids` would list a reduced vocabulary, which DFlash 2 never has.
        """
        num_candidates = min(self.config.selector_top_k, logits.shape[2])
        candidate_logits, candidates = logits.topk(num_candidates)  # [rows, 1, candidates]

        candidate_codes = self.candidate_selector.successor_codebook[candidates[:, 0]]
        scores = candidate_logits + bias_input @ candidate_codes.mT  # [rows, nodes, candidates]
        return Guess(scores.log_softmax(-1, dtype=torch.float32), candidates.expand_as(scores))

    def bias_weight(self) -> Tensor:
        return self.candidate_selector.successor_codebook

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Initialize as DFlash does. The convolutions and the selector start with no effect."""
        super().initialize(statistics, target_lm_head)
        for module in self.modules():
            if isinstance(module, _Convolution):
                module.base_kernel[:, 0] = 1
                module.kernel_projection.weight.zero_()
        # `successor_codebook` stays at zero, so the selector adds nothing at first. The other
        # codebook must be random, because if both were zero, neither would get a gradient.
        self.candidate_selector.predecessor_codebook.normal_(std=_INITIAL_CODEBOOK_STD)

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> DFlash2Config:
        keys = _DFlash2Keys.read(fields, source)
        block = parse_block_config(keys, fields, source)
        require(
            block.shape.hidden_size % keys.conv_group_size == 0,
            f"{source}: conv_group_size must divide hidden_size",
        )
        require(
            block.draft_vocab_size == block.vocab_size,
            f"{source}: DFlash 2 drafts the whole vocabulary, so draft_vocab_size must be "
            "vocab_size",
        )
        return DFlash2Config(
            **vars(block),
            conv_kernel_size=keys.conv_kernel_size,
            conv_group_size=keys.conv_group_size,
            selector_rank=keys.selector_rank,
            selector_top_k=keys.selector_top_k,
        )
