"""What a round needs to know about each row: its root, its limits, and how it samples.

The rows of one batch may have different temperatures and filters. They are therefore grouped by
their sampler, and `RoundInputs.call_per_sampler` runs a function once for each group.

A row's *noise* is the Gumbel noise that is added to its logits in order to sample a token.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.pages import Ahead
from eagle.core.records import Generation
from eagle.core.sampling import Filters, RowSampler, Sampler
from eagle.core.target import Decoder
from eagle.core.tensors import map_tensors, to_device
from eagle.engine.stops import Stops
from eagle.logits.grammar import Grammar

T = TypeVar("T")


class RowGroup(NamedTuple):
    """The rows that share one sampler, and their noise."""

    sampler: Sampler
    noise: Noise
    rows: Sequence[int]


class SamplingInputs(NamedTuple):
    """Every row's noise and sampling settings, in the form of inputs to a CUDA graph."""

    noise_keys: Tensor
    """[rows, depths] The hashes of (seed, position) from which the Gumbel noise is computed."""
    table: Tensor
    """[rows, 5] Whether each row samples, and its temperature, top-p, top-k and min-p."""
    filters: Filters
    """Which of top-k, top-p and min-p any row uses."""


@dataclass(frozen=True)
class RoundInputs:
    """Each row's root, depth limit, sampler and grammar for one round."""

    roots: Tensor
    """[rows] Each row's last token."""
    max_depths: Sequence[int]
    """The depth of the deepest draft that each row can emit within its length limit."""
    groups: Sequence[RowGroup]
    grammars: Mapping[int, Grammar] = field(default_factory=dict)
    """The grammar of each row that has one."""
    batch_noise: Noise | None = None
    """The sampling noise of the whole batch, which a CUDA graph needs in one piece.

    This is None if there is only one group, whose own noise already covers every row.
    """

    @staticmethod
    def of(
        answers: Sequence[Generation], stops: Stops, target: Decoder, ahead: Ahead | None = None
    ) -> "RoundInputs":
        """Collect the inputs of the next round of `answers`.

        Pass `ahead` if the device has committed a round whose tokens are not in `answers` yet.
        """
        rows_by_sampler = defaultdict(list)
        grammars = {}
        for row, answer in enumerate(answers):
            rows_by_sampler[Sampler.of(answer.request.sampling)].append(row)
            for processor in answer.processors:
                if isinstance(processor, Grammar):
                    grammars[row] = processor

        groups = [
            RowGroup(sampler, _noise_of(answers, rows, target, ahead), rows)
            for sampler, rows in rows_by_sampler.items()
        ]
        batch_noise = None  # A single group's noise already covers the whole batch.
        if len(groups) > 1:
            batch_noise = _noise_of(answers, range(len(answers)), target, ahead)

        if ahead:
            roots = ahead.roots
            unsettled_tokens = ahead.max_count
        else:
            roots = to_device([_last_token(answer) for answer in answers], target.device)
            unsettled_tokens = 0
        # The target adds one token of its own after the drafts, and that token needs room too.
        max_depths = [stops.room(answer) - unsettled_tokens - 1 for answer in answers]
        return RoundInputs(roots, max_depths, groups, grammars, batch_noise)

    @property
    def is_greedy(self) -> bool:
        """Whether no row samples."""
        return all(group.sampler.is_greedy for group in self.groups)

    def call_per_sampler(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(sampler, noise, *arguments)` for each group, and join the results.

        Each call gets only its group's rows of the tensors in `arguments`. The joined result has
        the rows in the batch's order again.
        """
        if len(self.groups) == 1:
            return function(self.groups[0].sampler, self.groups[0].noise, *arguments)

        row_indices = [to_device(group.rows, self.roots.device) for group in self.groups]
        results = []
        for group, rows in zip(self.groups, row_indices, strict=True):
            group_arguments = map_tensors(itemgetter(rows), arguments)
            results.append(function(group.sampler, group.noise, *group_arguments))
        batch_order = torch.cat(row_indices).argsort()
        return map_tensors(lambda *parts: torch.cat(parts)[batch_order], *results)

    def sampling(self, depths: int) -> SamplingInputs | None:
        """Return what a CUDA graph needs to sample `depths` levels, or None if no row samples."""
        if self.is_greedy:
            return None
        sampler_by_row = {row: group.sampler for group in self.groups for row in group.rows}
        samplers = [sampler_by_row[row] for row in sorted(sampler_by_row)]
        table, filters = RowSampler.tabulate(samplers, self.roots.device)
        # `batch_noise` is None only if there is a single group, whose noise then covers every row.
        noise = self.batch_noise or self.groups[0].noise
        return SamplingInputs(noise.keys(depths), table, filters)

    def for_graph(self, roots: Tensor, sampling: SamplingInputs | None) -> "RoundInputs":
        """Return the inputs to use inside a CUDA graph, in which all the rows form one group.

        The arguments are the graph's input tensors. `sampling` is None if every row is greedy.
        """
        # This sampler is greedy. Inside a graph, the host may not read a tensor's values.
        sampler = Sampler(may_read=False)
        # Any group's noise will do here. Greedy rows ignore it, and `using` replaces its values.
        noise = self.groups[0].noise
        if sampling:
            sampler = RowSampler(sampling.table, sampling.filters)
            # Compute the noise from the graph's input `noise_keys`. Greedy rows get none.
            noise = noise.using(sampling.noise_keys, sampler.is_sampled)
        group = RowGroup(sampler, noise, range(len(roots)))
        return RoundInputs(roots, self.max_depths, [group])


def _last_token(answer: Generation) -> int:
    return answer.tokens[-1] if answer.tokens else answer.request.prompt[-1]


def _noise_of(
    answers: Sequence[Generation], rows: Sequence[int], target: Decoder, ahead: Ahead | None
) -> Noise:
    """Return the sampling noise for some rows of the batch.

    The noise depends on each row's position. `ahead` is given if the device has committed a round
    whose tokens are not in `answers` yet. `ahead.counts` [rows] then holds how many tokens that
    round added.
    """
    # The engine has given a seed to every request that came without one.
    seeds = [cast(int, answers[row].request.sampling.seed) for row in rows]
    positions = [answers[row].length for row in rows]
    if ahead and len(rows) < len(answers):
        ahead = ahead._replace(counts=ahead.counts[to_device(rows, target.device)])
    return Noise(seeds, positions, target.vocab_size, target.device, ahead, target.picker)
