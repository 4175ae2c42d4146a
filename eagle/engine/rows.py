"""The inputs of one round. Rows may sample differently, so they are grouped by their sampler."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    sampler: Sampler
    noise: Noise
    rows: Sequence[int]


class SamplingInputs(NamedTuple):
    noise_keys: Tensor
    table: Tensor
    filters: Filters


@dataclass(frozen=True)
class Rows:
    roots: Tensor  # [rows] Each row's last token.
    max_depths: Sequence[int]  # A deeper draft would run past the row's limits.
    groups: Sequence[RowGroup]
    grammars: Mapping[int, Grammar] = field(default_factory=dict)  # By row.
    noise: Noise | None = None  # That of all the rows, if they are in several groups.

    @staticmethod
    def of(
        answers: Sequence[Generation], stops: Stops, target: Decoder, ahead: Ahead | None = None
    ) -> "Rows":
        members = defaultdict(list)
        for row, answer in enumerate(answers):
            members[Sampler.of(answer.request.sampling)].append(row)

        def noise_of(rows: Sequence[int]) -> Noise:
            # The engine has given a seed to every request that came without one.
            seeds = [cast(int, answers[row].request.sampling.seed) for row in rows]
            positions, own = [answers[row].length for row in rows], ahead
            if ahead and len(rows) < len(answers):
                own = ahead._replace(counts=ahead.counts[to_device(rows, target.device)])
            return Noise(seeds, positions, target.vocab_size, target.device, own)

        groups = [RowGroup(sampler, noise_of(rows), rows) for sampler, rows in members.items()]
        last = [(answer.tokens or answer.request.prompt)[-1] for answer in answers]
        roots = ahead.roots if ahead else to_device(last, target.device)
        # One token of a row's remaining room is the target's own.
        max_depths = [stops.room(answer) - 1 - (ahead.most if ahead else 0) for answer in answers]
        grammars = {
            row: processor
            for row, answer in enumerate(answers)
            for processor in answer.processors
            if isinstance(processor, Grammar)
        }
        noise = noise_of(range(len(answers))) if len(groups) > 1 else None
        return Rows(roots, max_depths, groups, grammars, noise)

    def by_sampler(self, function: Callable[..., T], *inputs: Any) -> T:
        """Call `function(sampler, noise, *inputs)` on each group's rows, and join the results."""
        if len(self.groups) == 1:
            return function(self.groups[0].sampler, self.groups[0].noise, *inputs)
        indices = [to_device(group.rows, self.roots.device) for group in self.groups]
        results = [
            function(group.sampler, group.noise, *map_tensors(lambda t, i=index: t[i], inputs))
            for group, index in zip(self.groups, indices, strict=True)
        ]
        order = torch.cat(indices).argsort()
        return map_tensors(lambda *parts: torch.cat(parts)[order], *results)

    def sampling(self, depths: int) -> SamplingInputs | None:
        """Return all that a CUDA graph needs in order to sample. None stands for greedy rows."""
        if all(group.sampler.is_greedy for group in self.groups):
            return None
        by_row = {row: group.sampler for group in self.groups for row in group.rows}
        table = RowSampler.tabulate([by_row[row] for row in sorted(by_row)], self.roots.device)
        return SamplingInputs((self.noise or self.groups[0].noise).keys(depths), *table)

    def for_graph(self, roots: Tensor, inputs: SamplingInputs | None) -> "Rows":
        """Return these rows as one group that is a function of a graph's input tensors alone."""
        sampler, noise = Sampler(may_read=False), self.groups[0].noise
        if inputs:
            sampler = RowSampler(inputs.table, inputs.filters)
            noise = noise.using(inputs.noise_keys, sampler.is_sampled)
        return Rows(roots, self.max_depths, [RowGroup(sampler, noise, range(len(roots)))])
