"""Processors that depend only on a token's position. They never wait for the device."""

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
        if nodes.answer.length < self.end:
            applies = (nodes.positions >= self.start) & (nodes.positions < self.end)
            logits[:, self.ids] = logits[:, self.ids].masked_fill(applies[:, None], -torch.inf)


@dataclass(frozen=True)
class Force(LogitsProcessor):
    """Allow only the tokens `ids` at one position."""

    ids: Tensor
    position: int

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        if 0 <= self.position - nodes.answer.length <= nodes.tree.levels:
            only = torch.full_like(logits[0], -torch.inf).index_fill_(0, self.ids, 0)
            logits.copy_(only.where((nodes.positions == self.position)[:, None], logits))


@dataclass(frozen=True)
class GrowingEnd(LogitsProcessor):
    """transformers' exponential_decay_length_penalty, which favours EOS more and more."""

    ids: Tensor
    start: int
    factor: float

    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        steps, own = (nodes.positions - self.start).clamp(min=0), logits[:, self.ids]
        growth = (self.factor ** steps.double() - 1).to(own.dtype)
        logits[:, self.ids] = own + (own.abs() * growth[:, None]).where(own.isfinite(), 0.0)
