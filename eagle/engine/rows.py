"""The inputs of one round. Rows may sample differently, so they are grouped by their sampler."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.records import Generation
from eagle.core.sampling import Sampler
from eagle.core.target import Decoder
from eagle.core.tensors import map_tensors, to_device
from eagle.engine.stops import Stops
from eagle.logits.grammar import Grammar

T = TypeVar("T")


class RowGroup(NamedTuple):
    sampler: Sampler
    noise: Noise
    rows: Sequence[int]


@dataclass(frozen=True)
class Rows:
    roots: Tensor  # [rows] Each row's last token.
    max_depths: Sequence[int]  # A deeper draft would run past the row's limits.
    groups: Sequence[RowGroup]
    grammars: Mapping[int, Grammar] = field(default_factory=dict)  # By row.

    @staticmethod
    def of(answers: Sequence[Generation], stops: Stops, target: Decoder) -> "Rows":
        members = defaultdict(list)
        for row, answer in enumerate(answers):
            members[Sampler.of(answer.request.sampling)].append(row)
        groups = []
        for sampler, rows in members.items():
            seeds = [answers[row].request.sampling.seed for row in rows]
            positions = [answers[row].length for row in rows]
            noise = Noise(seeds, positions, target.vocab_size, target.device)
            groups.append(RowGroup(sampler, noise, rows))
        roots = [(answer.tokens or answer.request.prompt)[-1] for answer in answers]
        # One token of a row's remaining room is the target's own.
        max_depths = [stops.room(answer) - 1 for answer in answers]
        grammars = {
            row: processor
            for row, answer in enumerate(answers)
            for processor in answer.processors
            if isinstance(processor, Grammar)
        }
        return Rows(to_device(roots, target.device), max_depths, groups, grammars)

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

    def noise_keys(self, depths: int) -> Tensor | None:
        """For rows of one sampler, return all that a CUDA graph needs to compute their noise."""
        ((sampler, noise, _),) = self.groups
        return None if sampler.is_greedy else noise.keys(depths)

    def for_graph(self, roots: Tensor, noise_keys: Tensor | None) -> "Rows":
        """Return these rows as a function of a CUDA graph's input tensors alone."""
        ((sampler, noise, rows),) = self.groups
        group = RowGroup(sampler.without_reads(), noise.using(noise_keys), rows)
        return Rows(roots, self.max_depths, [group])
