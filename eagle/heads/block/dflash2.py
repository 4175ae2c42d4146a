"""DFlash 2 adds convolutions along the block, and rescores each slot's best tokens in context."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.drafter import Guess
from eagle.errors import require
from eagle.heads.base import Fields, positive_integer
from eagle.heads.block.config import BlockConfig, parse_block
from eagle.heads.block.dflash import DFlashHead
from eagle.heads.block.layer import Sublayer
from eagle.heads.feature_statistics import FeatureStatistics

_FIRST_SCALE = 0.1  # The standard deviation of a new predecessor codebook.


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(BlockConfig):
    conv_kernel_size: int
    conv_group_size: int  # This many channels share a kernel's input-dependent part.
    selector_rank: int
    selector_top_k: int


class _Convolution(nn.Module):
    """It convolves a sublayer's input and its output. Both kernels depend on the input."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        hidden, size = config.shape.hidden_size, config.conv_kernel_size
        self._block, self._group = config.block_size, config.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, size, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * size * hidden // self._group, bias=False)

    def forward(self, hidden: Tensor, sublayer: Sublayer) -> Tensor:
        changes = self.kernel_projection(hidden).repeat_interleave(self._group, -1)
        before, after = (self.base_kernel + changes.unflatten(-1, self.base_kernel.shape)).unbind(2)
        return self._convolve(sublayer(self._convolve(hidden, before)), after)

    def _convolve(self, hidden: Tensor, kernels: Tensor) -> Tensor:
        blocks = hidden.unflatten(1, (-1, self._block))
        earlier = [
            F.pad(blocks, (0, 0, back, 0))[:, :, : self._block] for back in range(kernels.shape[2])
        ]
        return (torch.stack(earlier, 3).flatten(1, 2) * kernels).sum(2)


class _Selector(nn.Module):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(
            torch.zeros(config.vocab_size, config.selector_rank)
        )
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.hidden_projection = nn.Linear(
            config.shape.hidden_size, config.selector_rank, bias=False
        )


class DFlash2Head(DFlashHead):
    Config = DFlash2Config
    method, ranks_without_bias = "dflash2", True
    own_keys: ClassVar[Fields] = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    }

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.attention_conv, layer.mlp_conv = _Convolution(config), _Convolution(config)
        self.candidate_selector = _Selector(config)

    def follow(self, slot: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        selector = self.candidate_selector
        return selector.predecessor_codebook[previous] * selector.hidden_projection(slot), state

    def guess(
        self, slot: Tensor, logits: Tensor, previous: Tensor, extra: Tensor, ids: Tensor | None
    ) -> Guess:
        best, tokens = logits.topk(min(self.config.selector_top_k, logits.shape[2]))
        scores = best + extra @ self.candidate_selector.successor_codebook[tokens[:, 0]].mT
        return Guess(scores.log_softmax(-1, dtype=torch.float32), tokens.expand_as(scores))

    def bias_weight(self) -> Tensor:
        return self.candidate_selector.successor_codebook

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """At first the convolutions and the selector change nothing, as in DFlash."""
        super().initialize(statistics, target_lm_head)
        for module in self.modules():
            if isinstance(module, _Convolution):
                module.base_kernel[:, 0] = 1
                module.kernel_projection.weight.zero_()
        self.candidate_selector.predecessor_codebook.normal_(std=_FIRST_SCALE)

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> DFlash2Config:
        own: Fields = {
            key: positive_integer(cls.own_keys | fields, key, source) for key in cls.own_keys
        }
        config = DFlash2Config(
            **parse_block(fields, source, from_anchor=False, non_causal=True), **own
        )
        require(
            config.shape.hidden_size % config.conv_group_size == 0
            and config.draft_vocab_size == config.vocab_size,
            f"{source}: conv_group_size must divide hidden_size, and the vocabulary must be whole",
        )
        return config
