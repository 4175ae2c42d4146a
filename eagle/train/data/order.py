"""Decide which samples each step trains on, and how they are divided among its forward passes.

Both depend only on the seed, the step and the number of passes in a step. So a run resumes exactly,
even on another number of ranks.
"""

import heapq
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from eagle.core.noise import derive_seed
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.options import Hyperparameters


class _Epoch(NamedTuple):
    """One pass over the data. Step k takes `shuffled[step_starts[k] : step_starts[k + 1]]`."""

    shuffled: list[int]
    """Each sample's position in the corpus, listed in this epoch's order."""
    step_starts: Sequence[int]


class Order:
    """The order of a run's data. `passes_per_step` counts the forward passes of all ranks."""

    def __init__(self, corpus: Corpus, settings: Hyperparameters, passes_per_step: int) -> None:
        self._corpus = corpus
        self._settings = settings
        self._passes_per_step = passes_per_step
        self._lengths: list[int] = corpus.lengths.tolist()
        # With --batch-tokens, epochs differ in their numbers of steps. So the first step of each
        # is found by laying out the epochs before it, and this list grows on demand.
        self._first_step_of_epoch = [0]
        # The cache holds two epochs, because features are requested a step ahead, and that step may
        # be in the next epoch.
        self._epoch = lru_cache(maxsize=2)(self._lay_out_epoch)

    def total_steps(self, epochs: int, max_steps: int | None) -> int:
        """Return the length of a run, which is `max_steps` or else the steps in `epochs` epochs."""
        if max_steps:
            return max_steps
        while len(self._first_step_of_epoch) <= epochs:
            self._add_epoch()
        return self._first_step_of_epoch[epochs]

    def passes_of(self, step: int) -> list[list[Sample]]:
        """Return the samples of each forward pass. At the end of an epoch, a pass may be empty."""
        while self._first_step_of_epoch[-1] <= step:
            self._add_epoch()
        epoch_number = bisect_right(self._first_step_of_epoch, step) - 1
        step_in_epoch = step - self._first_step_of_epoch[epoch_number]

        epoch = self._epoch(epoch_number)
        start = epoch.step_starts[step_in_epoch]
        end = epoch.step_starts[step_in_epoch + 1]
        passes = self._fill_passes(epoch.shuffled[start:end])
        return [[self._corpus[position] for position in positions] for positions in passes]

    def _add_epoch(self) -> None:
        epoch = self._epoch(len(self._first_step_of_epoch) - 1)
        num_steps = len(epoch.step_starts) - 1
        self._first_step_of_epoch.append(self._first_step_of_epoch[-1] + num_steps)

    def _lay_out_epoch(self, epoch_number: int) -> _Epoch:
        seed = derive_seed(self._settings.seed, "epoch", epoch_number)
        generator = torch.Generator().manual_seed(seed)
        shuffled = torch.randperm(len(self._corpus), generator=generator).tolist()

        step_starts = array("q", [0])
        while step_starts[-1] < len(shuffled):
            start = step_starts[-1]
            # A slice would copy the rest of the epoch for every step, so this is a generator.
            remaining = (shuffled[index] for index in range(start, len(shuffled)))
            num_taken = sum(len(positions) for positions in self._fill_passes(remaining))
            step_starts.append(start + num_taken)
        return _Epoch(shuffled, step_starts)

    def _fill_passes(self, positions: Iterable[int]) -> list[list[int]]:
        """Fill the forward passes of one step with the samples at `positions`, in their order.

        Each sample goes to the emptiest pass. Filling stops at the first sample that does not fit
        there. A pass is measured in tokens under --batch-tokens, and otherwise in samples. An empty
        pass takes any sample, however long it is.
        """
        batch_tokens = self._settings.batch_tokens
        capacity = batch_tokens if batch_tokens else self._settings.batch_size
        passes: list[list[int]] = [[] for _ in range(self._passes_per_step)]
        load_heap = [(0, pass_number) for pass_number in range(self._passes_per_step)]

        for position in positions:
            size = self._lengths[position] if batch_tokens else 1
            load, pass_number = load_heap[0]
            if load > 0 and load + size > capacity:
                break
            passes[pass_number].append(position)
            heapq.heapreplace(load_heap, (load + size, pass_number))
        return passes


def divide_into_passes(samples: list[Sample], settings: Hyperparameters) -> Iterator[list[Sample]]:
    """Divide `samples`, without shuffling, into forward passes no larger than training's."""
    current_pass: list[Sample] = []
    current_tokens = 0
    for sample in samples:
        if settings.batch_tokens:
            fits = current_tokens + len(sample.tokens) <= settings.batch_tokens
        else:
            fits = len(current_pass) < settings.batch_size
        if current_pass and not fits:
            yield current_pass
            current_pass = []
            current_tokens = 0
        current_pass.append(sample)
        current_tokens += len(sample.tokens)
    yield current_pass
