"""Which conversations each step trains on, and how they are divided among its forward passes.

Both depend only on the seed, the step and the passes in a step. So a run resumes exactly, also on
another number of ranks.
"""

import heapq
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

import torch

from eagle.core.noise import derive_seed
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.options import Hyperparameters


class Order:
    def __init__(self, corpus: Corpus, settings: Hyperparameters, passes: int) -> None:
        """`passes` counts the forward passes of one step, on all ranks together."""
        self._corpus, self._settings, self.passes = corpus, settings, passes
        self._lengths: list[int] = corpus.lengths.tolist()
        self._epoch_starts = [0]  # The first step of each epoch that has been laid out.
        self._epoch = lru_cache(2)(self._lay_out)

    def steps_of(self, epochs: int, max_steps: int | None) -> int:
        while not max_steps and len(self._epoch_starts) <= epochs:
            self._add_epoch()
        return max_steps or self._epoch_starts[epochs]

    def passes_of(self, step: int) -> list[list[Sample]]:
        """A pass may be empty, as in the last step of an epoch."""
        while self._epoch_starts[-1] <= step:
            self._add_epoch()
        epoch = bisect_right(self._epoch_starts, step) - 1
        order, ends = self._epoch(epoch)
        place = step - self._epoch_starts[epoch]
        chosen = order[ends[place] : ends[place + 1]]
        return [[self._corpus[n] for n in own] for own in self._divided(iter(chosen))]

    def _add_epoch(self) -> None:
        _, ends = self._epoch(len(self._epoch_starts) - 1)
        self._epoch_starts.append(self._epoch_starts[-1] + len(ends) - 1)

    def _lay_out(self, epoch: int) -> tuple[list[int], "array[int]"]:
        """Return the shuffled conversations, and how many of them come before each step."""
        generator = torch.Generator().manual_seed(derive_seed(self._settings.seed, "epoch", epoch))
        order, ends = (
            torch.randperm(len(self._corpus), generator=generator).tolist(),
            array("q", [0]),
        )
        while ends[-1] < len(order):
            rest = map(order.__getitem__, range(ends[-1], len(order)))
            ends.append(ends[-1] + sum(map(len, self._divided(rest))))
        return order, ends

    def _divided(self, places: Iterator[int]) -> list[list[int]]:
        """Give each conversation to the emptiest pass, until one does not fit there."""
        tokens = self._settings.batch_tokens
        passes: list[list[int]] = [[] for _ in range(self.passes)]
        loads = [(0, number) for number in range(self.passes)]
        for place in places:
            (load, number), size = loads[0], self._lengths[place] if tokens else 1
            if load and load + size > (tokens or self._settings.batch_size):
                break
            passes[number].append(place)
            heapq.heapreplace(loads, (load + size, number))
        return passes


def packed(samples: list[Sample], settings: Hyperparameters) -> Iterator[list[Sample]]:
    """Divide conversations, in their order, into passes of the size that training has."""
    own: list[Sample] = []
    for sample in samples:
        tokens = sum(len(each.tokens) for each in (*own, sample))
        is_full = (
            tokens > settings.batch_tokens
            if settings.batch_tokens
            else len(own) == settings.batch_size
        )
        if own and is_full:
            yield own
            own = []
        own.append(sample)
    yield own
