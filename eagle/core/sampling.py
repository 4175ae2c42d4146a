"""Choose the target's next token from its logits."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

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

    def without_reads(self) -> "Sampler":
        return replace(self, may_read=False)

    def scores(self, logits: Tensor) -> Tensor:
        """The next token has the largest of these scores, after any Gumbel noise is added."""
        return logits if self.is_greedy else self.filtered(logits)

    def filtered(self, logits: Tensor) -> Tensor:
        """Apply the temperature, top-k, top-p and min-p, in transformers' order."""
        scores = logits.float()
        scores = (scores - scores.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if 0 < self.top_k < scores.shape[-1]:
            lowest = scores.topk(self.top_k).values[..., -1:]
            scores = scores.masked_fill(scores < lowest, -torch.inf)
        if self.top_p < 1:
            kept = _nucleus(scores.softmax(-1), self.top_p, self.may_read and scores.is_cpu)
            scores = scores.masked_fill(~kept, -torch.inf)
        if self.min_p:  # The likeliest token's score is 0.
            scores = scores.masked_fill(scores < math.log(self.min_p), -torch.inf)
        return scores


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
