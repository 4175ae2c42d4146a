"""Apply a request's temperature, top-k, top-p and min-p to logits.

A sampler does not draw a token itself. It returns scores, and the next token is the one with the
largest score after the Gumbel noise of `noise.py` has been added. Greedy decoding adds no noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.tensors import to_device
from eagle.options import SamplingParams

# Top-p usually keeps fewer tokens than this, so sorting the whole vocabulary is seldom needed.
_USUAL_NUCLEUS_SIZE = 512
MIN_TEMPERATURE = 1e-30  # A lower temperature could round to 0 in float32.


@dataclass(frozen=True)
class Sampler:
    """The sampling settings that a group of rows has in common."""

    temperature: float = 0.0
    """A temperature of 0 means greedy decoding."""
    top_p: float = 1.0
    """Keep the smallest set of likeliest tokens whose probabilities sum to at least this."""
    top_k: int = 0
    """Keep this many of the likeliest tokens. A value of 0 keeps them all."""
    min_p: float = 0.0
    """Drop a token whose probability is below this fraction of the likeliest token's."""
    may_read: bool = True
    """Whether code may read a tensor's values on the host. Inside a CUDA graph it may not."""

    @staticmethod
    def of(sampling: SamplingParams) -> "Sampler":
        """Return the sampler for a request's settings."""
        if sampling.temperature == 0:
            # No filter can change the likeliest token, so all greedy requests share one sampler.
            return Sampler()
        min_p = sampling.min_p or 0.0
        return Sampler(sampling.temperature, sampling.top_p, sampling.sample_top_k, min_p)

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always chosen."""
        return self.temperature == 0

    @property
    def has_filters(self) -> bool:
        """Whether top-k, top-p or min-p may drop some tokens."""
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def scores(self, logits: Tensor) -> Tensor:
        """Return the scores that decide the next token: the logits if greedy, else `filtered`."""
        return logits if self.is_greedy else self.filtered(logits)

    def filtered(self, logits: Tensor) -> Tensor:
        """Apply the temperature, top-k, top-p and min-p, in the same order as transformers.

        The softmax of the result is the distribution to sample from. A dropped token gets `-inf`.
        """
        scores = logits.float()
        scores = scores - scores.amax(-1, keepdim=True)
        if self.temperature != 1:
            scores /= max(self.temperature, MIN_TEMPERATURE)
        if 0 < self.top_k < scores.shape[-1]:
            lowest_kept = scores.topk(self.top_k).values[..., -1:]
            scores = scores.masked_fill(scores < lowest_kept, -torch.inf)
        if self.top_p < 1:
            # The shortcuts of `_nucleus` read values on the host. On a GPU that would mean a wait.
            may_read_on_host = self.may_read and scores.is_cpu
            kept = _nucleus(scores.softmax(-1), self.top_p, may_read_on_host=may_read_on_host)
            scores = scores.masked_fill(~kept, -torch.inf)
        if self.min_p:
            # The largest score was shifted to 0, so each score equals log(p / p_max).
            scores = scores.masked_fill(scores < math.log(self.min_p), -torch.inf)
        return scores

    def where_sampled(self, sampled: Tensor, greedy: Tensor) -> Tensor:
        """Take `sampled` for the rows that sample, and `greedy` for the others.

        Both are `[rows, nodes, tokens]`. Callers skip this method for a greedy sampler, so here
        every row samples. Only the subclass `RowSampler` mixes the two kinds of row.
        """
        return sampled


class Filters(NamedTuple):
    """Whether any row of a batch uses each filter. A CUDA graph leaves out the unused filters."""

    top_k: bool
    top_p: bool
    min_p: bool


class RowSampler(Sampler):
    """A sampler whose settings are tensors [rows, 1, 1], so that they can differ between rows.

    The settings are then inputs of a CUDA graph, and one graph serves every temperature and filter.
    A greedy row has a temperature of 1 and no filter, and gets no noise.
    """

    temperature: Any
    top_p: Any
    top_k: Any
    min_p: Any
    is_sampled: Tensor
    _filters: Filters

    def __init__(self, table: Tensor, filters: Filters) -> None:
        """Take the `table` of settings and the `filters` that `RowSampler.tabulate` returns."""
        settings: Sequence[Any] = table[:, :, None, None].unbind(1)
        is_sampled, temperature, top_p, top_k, min_p = settings
        # This sampler runs inside a CUDA graph, where the host may not read a tensor's values.
        super().__init__(temperature, top_p, top_k, min_p, may_read=False)
        self.is_sampled = is_sampled > 0
        self._filters = filters

    @staticmethod
    def tabulate(samplers: Sequence[Sampler], device: torch.device) -> tuple[Tensor, Filters]:
        """Return a table [rows, 5] of the rows' settings, and the filters that any row uses."""
        rows = []
        for sampler in samplers:
            # A greedy row is left unscaled, to avoid dividing by its temperature of 0. It stays
            # greedy because it gets no noise.
            temperature = 1 if sampler.is_greedy else sampler.temperature
            is_sampled = not sampler.is_greedy
            rows.append((is_sampled, temperature, sampler.top_p, sampler.top_k, sampler.min_p))
        filters = Filters(
            top_k=any(sampler.top_k > 0 for sampler in samplers),
            top_p=any(sampler.top_p < 1 for sampler in samplers),
            min_p=any(sampler.min_p > 0 for sampler in samplers),
        )
        return to_device(rows, device, torch.float32), filters

    @property
    def is_greedy(self) -> bool:
        return False

    def filtered(self, logits: Tensor) -> Tensor:
        _, nodes, vocab_size = logits.shape
        scores = logits.float()
        scores = scores - scores.amax(-1, keepdim=True)
        scores = scores / self.temperature.clamp(min=MIN_TEMPERATURE)
        if self._filters.top_k:
            # A top-k of 0 wraps around to the last rank, which keeps every token.
            last_rank = (self.top_k.long() - 1).clamp(max=vocab_size - 1) % vocab_size
            ranked = scores.sort(-1, descending=True).values
            lowest_kept = ranked.gather(-1, last_rank.expand(-1, nodes, -1))
            scores = scores.masked_fill(scores < lowest_kept, -torch.inf)
        if self._filters.top_p:
            in_nucleus = _nucleus(scores.softmax(-1), self.top_p, may_read_on_host=False)
            kept = in_nucleus | (self.top_p >= 1)
            scores = scores.masked_fill(~kept, -torch.inf)
        if self._filters.min_p:
            # The largest score was shifted to 0, so each score equals log(p / p_max).
            scores = scores.masked_fill(scores < self.min_p.log(), -torch.inf)
        return scores

    def where_sampled(self, sampled: Tensor, greedy: Tensor) -> Tensor:
        return sampled.where(self.is_sampled, greedy)


def _nucleus(probabilities: Tensor, top_p: float, *, may_read_on_host: bool) -> Tensor:
    """Return a mask of the fewest likeliest tokens whose probabilities sum to at least `top_p`.

    If tokens tie at the edge of the set, those with the lower ids are kept.

    `may_read_on_host` allows two shortcuts that branch on the tensor's values: a partial sort, and
    skipping the handling of ties. It must be false on a GPU and inside a CUDA graph.
    """
    if may_read_on_host:
        descending = _largest_probabilities(probabilities, top_p)
    else:
        descending = probabilities.sort(-1, descending=True).values
    mass_before = descending.cumsum(-1) - descending
    size = (mass_before < top_p).sum(-1, keepdim=True)
    # The size is 0 only if the logits overflowed to NaN. The clamp keeps the index valid then.
    lowest_kept = descending.gather(-1, (size - 1).clamp_(min=0))

    # Tokens that tie with `lowest_kept` may make this set too large. The last of them are dropped.
    kept = probabilities >= lowest_kept
    excess_ties = kept.sum(-1, keepdim=True, dtype=torch.int32) - size
    if may_read_on_host and not excess_ties.any():
        return kept
    ties_so_far = (probabilities == lowest_kept).cumsum(-1, dtype=torch.int32)
    ties_to_keep = ties_so_far[..., -1:] - excess_ties
    return kept & ((probabilities > lowest_kept) | (ties_so_far <= ties_to_keep))


def _largest_probabilities(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the largest probabilities in descending order, at least enough to sum to `top_p`.

    `probabilities` must be on a CPU. This function avoids torch's full sort, which there costs as
    much as verifying one more node.
    """
    largest = probabilities.topk(min(_USUAL_NUCLEUS_SIZE, probabilities.shape[-1])).values
    if (largest.sum(-1) >= top_p).all():
        return largest
    # The nucleus is unusually large, so everything must be sorted. NumPy sorts faster than torch.
    return torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
