"""Choose the target's next token from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.tensors import to_device
from eagle.options import SamplingParams

_NUCLEUS_GUESS = 512  # Most nuclei have fewer tokens than this, so a full sort is seldom needed.


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    may_read: bool = True  # It may read tensors from the host. This is false in a CUDA graph.

    @staticmethod
    def of(sampling: SamplingParams) -> "Sampler":
        if sampling.temperature == 0:  # The filters cannot change the likeliest token.
            return Sampler()
        min_p = sampling.min_p or 0.0
        return Sampler(sampling.temperature, sampling.top_p, sampling.sample_top_k, min_p)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def scores(self, logits: Tensor) -> Tensor:
        """The next token has the largest of these scores, after any Gumbel noise is added."""
        return logits if self.is_greedy else self.filtered(logits)

    def filtered(self, logits: Tensor) -> Tensor:
        """Apply the temperature, top-k, top-p and min-p, in transformers' order."""
        scores = logits.float()
        scores = scores - scores.amax(-1, keepdim=True)
        if self.temperature != 1:
            scores /= max(self.temperature, 1e-30)
        if 0 < self.top_k < scores.shape[-1]:
            lowest = scores.topk(self.top_k).values[..., -1:]
            scores = scores.masked_fill(scores < lowest, -torch.inf)
        if self.top_p < 1:
            kept = _nucleus(scores.softmax(-1), self.top_p, self.may_read and scores.is_cpu)
            scores = scores.masked_fill(~kept, -torch.inf)
        if self.min_p:  # The likeliest token's score is 0.
            scores = scores.masked_fill(scores < math.log(self.min_p), -torch.inf)
        return scores

    def where_sampled(self, sampled: Tensor, greedy: Tensor) -> Tensor:
        """Choose for each row between two results [rows, nodes, n]. It is not called if greedy."""
        return sampled


class Filters(NamedTuple):
    """The filters that some row of a batch uses. A graph runs only those."""

    top_k: bool
    top_p: bool
    min_p: bool


class RowSampler(Sampler):
    """The samplers of a batch's rows, as tensors [rows, 1, 1]. One graph then serves all values.

    A greedy row has a temperature of 1 and no filter, and gets no noise.
    """

    temperature: Any
    top_p: Any
    top_k: Any
    min_p: Any
    is_sampled: Tensor
    _filters: Filters

    def __init__(self, table: Tensor, filters: Filters) -> None:
        """The arguments come from `tabulate`."""
        is_sampled, *values = table[:, :, None, None].unbind(1)
        super().__init__(*values, may_read=False)  # type: ignore[arg-type, misc]
        vars(self).update(is_sampled=is_sampled > 0, _filters=filters)

    @staticmethod
    def tabulate(samplers: Sequence[Sampler], device: torch.device) -> tuple[Tensor, Filters]:
        rows = [
            (s.temperature > 0, s.temperature or 1, s.top_p, s.top_k, s.min_p) for s in samplers
        ]
        used = zip(*((s.top_k > 0, s.top_p < 1, s.min_p > 0) for s in samplers), strict=True)
        return to_device(rows, device, torch.float32), Filters(*map(any, used))

    @property
    def is_greedy(self) -> bool:
        return False

    def filtered(self, logits: Tensor) -> Tensor:
        scores, size = logits.float(), logits.shape[-1]
        scores = (scores - scores.amax(-1, keepdim=True)) / self.temperature.clamp(min=1e-30)
        if self._filters.top_k:
            place = (self.top_k.long() - 1).clamp(max=size - 1) % size  # 0 keeps every token.
            lowest = scores.sort(-1, True).values.gather(-1, place.expand(-1, scores.shape[1], -1))
            scores = scores.masked_fill(scores < lowest, -torch.inf)
        if self._filters.top_p:
            kept = _nucleus(scores.softmax(-1), self.top_p, False) | (self.top_p >= 1)
            scores = scores.masked_fill(~kept, -torch.inf)
        if self._filters.min_p:
            scores = scores.masked_fill(scores < self.min_p.log(), -torch.inf)
        return scores

    def where_sampled(self, sampled: Tensor, greedy: Tensor) -> Tensor:
        return sampled.where(self.is_sampled, greedy)


def _nucleus(probabilities: Tensor, mass: float, may_read: bool) -> Tensor:
    """Mark the smallest set of tokens that holds `mass`. Ties go to the lower ids."""
    best = _likeliest(probabilities, mass) if may_read else probabilities.sort(-1, True).values
    count = (best.cumsum(-1) - best < mass).sum(-1, keepdim=True)
    least = best.gather(-1, (count - 1).clamp_(min=0))  # It is 0 after an overflow.
    kept = probabilities >= least
    spare = kept.sum(-1, keepdim=True, dtype=torch.int32) - count
    if may_read and not spare.any():
        return kept
    ties = (probabilities == least).cumsum(-1, dtype=torch.int32)
    return kept & ((probabilities > least) | (ties <= ties[..., -1:] - spare))


def _likeliest(probabilities: Tensor, mass: float) -> Tensor:
    """Return enough of the largest probabilities to hold `mass`, in descending order.

    On a CPU, torch's full sort would cost as much as verifying another node.
    """
    best = probabilities.topk(min(_NUCLEUS_GUESS, probabilities.shape[-1])).values
    if (best.sum(-1) >= mass).all():
        return best
    return torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
