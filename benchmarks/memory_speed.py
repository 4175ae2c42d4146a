"""Measure how fast torch's threads read memory, which sets the floor of a decoding step."""

import statistics
import time

import torch

from eagle.core.tensors import zeros_in_huge_pages

_BYTES = 400_000_000  # This is far more than a CPU's caches hold.
_READS_PER_SAMPLE = 5


class MemorySpeed:
    """Times sums of a large tensor. The speed drifts, so sample it beside the timed work."""

    def __init__(self) -> None:
        # The memory is written once, because pages of untouched zeros would be read from a cache.
        self._memory = zeros_in_huge_pages(_BYTES).view(torch.float32).fill_(1)
        self._seconds_per_byte: list[float] = []

    def sample(self) -> float:
        """Time a few reads, and return their seconds per byte."""
        started = time.perf_counter()
        for _ in range(_READS_PER_SAMPLE):
            self._memory.sum()
        seconds_per_byte = (time.perf_counter() - started) / (_READS_PER_SAMPLE * _BYTES)
        self._seconds_per_byte.append(seconds_per_byte)
        return seconds_per_byte

    def seconds_to_read(self, num_bytes: float) -> float:
        """Return the time to read `num_bytes`, at the mean speed of all the samples so far."""
        return statistics.fmean(self._seconds_per_byte) * num_bytes
