"""Processors that depend only on the position of the token that is being chosen.

A position counts from the start of the prompt. The token that follows a node is at the position
`answer.length + depth`, where `depth` is the node's. Depths stay on the device, so no processor in
this file makes the host wait.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.processor import LogitsProcessor, Nodes


@dataclass(frozen=True)
class Suppress(LogitsProcessor):
    """Ban the tokens `ids` at the positions from `start` up to, but not including, `end`."""

    ids: Tensor
    start: int = 0
    end: float = math.inf

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        if nodes.answer.length >= self.end:
            return
        is_in_range = (nodes.positions >= self.start) & (nodes.positions < self.end)
        logits[:, self.ids] = logits[:, self.ids].masked_fill(is_in_range[:, None], -torch.inf)


@dataclass(frozen=True)
class Force(LogitsProcessor):
    """Allow only the tokens `ids` at one position."""

    ids: Tensor
    position: int

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        forced_depth = self.position - nodes.answer.length
        if not 0 <= forced_depth <= nodes.tree.levels:  # No node of this tree is at that position.
            return
        forced_logits = torch.full_like(logits[0], -torch.inf).index_fill_(0, self.ids, 0)
        is_forced = nodes.positions == self.position
        logits.copy_(torch.where(is_forced[:, None], forced_logits, logits))


@dataclass(frozen=True)
class FavourEnding(LogitsProcessor):
    """Favour the end-of-text tokens `ids` more and more, from the position `start` on.

    At n positions past `start`, such a token's logit gains `abs(logit) * (factor ** n - 1)`. This
    is transformers' `exponential_decay_length_penalty`.
    """

    ids: Tensor
    start: int
    factor: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        end_logits = logits[:, self.ids]
        distances = (nodes.positions - self.start).clamp(min=0)
        growth = (self.factor ** distances.double() - 1).to(end_logits.dtype)

        # A banned token gets no bonus, because adding inf to its -inf would give NaN.
        bonus = torch.where(end_logits.isfinite(), end_logits.abs() * growth[:, None], 0.0)
        logits[:, self.ids] = end_logits + bonus
