"""Features from vLLM's `extract_hidden_states` method, fetched ahead of the step that needs them.

A sample's features are the target's hidden states at some of its layers, which are called *taps*.
"""

import time
from collections.abc import Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from eagle.errors import ServerError, require
from eagle.models.outer import OuterTarget
from eagle.options import ServerOptions
from eagle.remote.vllm import TAPS_SETTING, Served, VllmServer
from eagle.train.data.corpus import Sample
from eagle.train.data.features import Features

_CLOSING_SECONDS = 5.0
_PARALLEL_REQUESTS = 8  # Each rank keeps this many requests open.


class Fetched(NamedTuple):
    """What the server gave for one sample."""

    features: Tensor
    """The features [length, width], in the server's own type."""
    greedy_token: int | None
    """The token that the server chose after the sample, if it said which."""


class ServedFeatures(Features):
    """Fetches features from a vLLM server that writes its files under `folder`.

    Call `probe` once before reading any features.
    """

    reads_ahead = True

    def __init__(
        self, target: OuterTarget, taps: Sequence[int], options: ServerOptions, folder: Path | None
    ) -> None:
        self.server = VllmServer(options, folder)
        self.layers = [*taps, target.shape.layers]
        """The taps that the server must be configured with. The last gives the final state."""
        self._target = target
        self._pool: ThreadPool | None = None
        self._pending: dict[int, AsyncResult[Fetched]] = {}  # The keys are the samples' indices.

    def probe(self, sample: Sample) -> Fetched:
        """Connect to the server, and fetch the features of a short sample."""
        # This also loads the target's final norm, before several threads need it.
        return self._as_features(self.server.probe(sample.tokens.tolist(), sample.location))

    def request(self, samples: Sequence[Sample]) -> None:
        if self._pool is None:
            # A ThreadPool has daemon threads, so a stalled server cannot keep a stopped run alive.
            self._pool = ThreadPool(_PARALLEL_REQUESTS)
        for sample in samples:
            if sample.index not in self._pending:
                self._pending[sample.index] = self._pool.apply_async(self.fetch, [sample])

    def wait_for(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._pending[sample.index].get()

    def read(self, sample: Sample) -> Tensor:
        return self.fetch(sample).features.float()

    def read_all(self, samples: Sequence[Sample]) -> list[Tensor]:
        self.request(samples)
        return [self._pending.pop(sample.index).get().features for sample in samples]

    def close(self) -> None:
        """Give the open requests a few seconds to finish, so that their files are removed."""
        if self._pool is None:
            return
        self._pool.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for result in self._pending.values():
            result.wait(max(0, deadline - time.monotonic()))

    def fetch(self, sample: Sample) -> Fetched:
        """Fetch one sample's features now, and try again after temporary faults."""
        return self._as_features(self.server.read(sample.tokens.tolist(), sample.location))

    def _as_features(self, served: Served) -> Fetched:
        shape = list(served.states.shape[1:])
        needed_shape = [len(self.layers), self._target.shape.hidden_size]
        require(
            shape == needed_shape,
            f"{self.server.url} gives states of the shape {shape} for a token, and this run needs "
            f"{needed_shape}; serve {self._target.name} with {TAPS_SETTING} {self.layers}",
            ServerError,
        )
        return Fetched(self._target.features_of(served.states), served.greedy_token)
