"""Features from vLLM's `extract_hidden_states` method, fetched ahead of the step that needs them.

A sample's features are the target's hidden states at some of its layers, which are called *taps*.
Each sample is sent as a completion request for one token. The server writes the sample's hidden
states to a file on a shared disk, and its reply names that file. The file is then read and removed.
"""

import fcntl
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasPath, BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from eagle.errors import ServerError, require
from eagle.models.outer import OuterTarget
from eagle.train.client import Client, Fault
from eagle.train.data.corpus import Sample
from eagle.train.data.features import FEATURE_TOLERANCE, Features, relative_errors
from eagle.train.options import ServerOptions

TAPS_SETTING = "eagle_aux_hidden_state_layer_ids"  # vLLM's config lists its taps under this key.

_DEFAULT_TIMEOUT_SECONDS = 120.0
_CLOSING_SECONDS = 5.0
_POLLING_SECONDS = 0.01
_PARALLEL_REQUESTS = 8  # Each rank keeps this many requests open.
_MAX_QUOTED_CHARACTERS = 200


class _Completion(BaseModel):
    """The fields that are read from vLLM's reply to /v1/completions."""

    path: str = Field(validation_alias=AliasPath("kv_transfer_params", "hidden_states_path"))
    prompt_ids: list[int] = Field(validation_alias=AliasPath("choices", 0, "prompt_token_ids"))
    new_ids: list[int] = Field([], validation_alias=AliasPath("choices", 0, "token_ids"))


class Served(NamedTuple):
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
        self.client = Client(options, _DEFAULT_TIMEOUT_SECONDS)
        self.layers = [*taps, target.shape.layers]
        """The taps that the server must be configured with. The last gives the final state."""
        self._target = target
        if folder is None:
            folder = Path(tempfile.gettempdir())
        self._folder = folder.resolve()

        self._model_name: str | None = None
        # `probe` keeps a short sample and its features here. After a fault they are fetched again,
        # to check that the server still runs the same model.
        self._first_probe: tuple[Sample, Tensor] | None = None
        self._pool: ThreadPool | None = None
        self._pending: dict[int, AsyncResult[Served]] = {}  # The keys are the samples' indices.

    def probe(self, sample: Sample) -> Served:
        """Connect to the server, and fetch the features of a short sample.

        They are kept, so that after a fault we can check that the server still runs the same model.
        """
        self._model_name = self.client.model()
        # Reading this loads the target's final norm now, before several threads need it.
        _ = self._target.last_norm
        served = self.fetch(sample)
        self._first_probe = (sample, served.features.float())
        return served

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

    def fetch(self, sample: Sample) -> Served:
        """Fetch one sample's features now, and try again after temporary faults."""
        is_retry = False

        def attempt() -> Served:
            nonlocal is_retry
            if is_retry:
                self._require_same_server()
            is_retry = True
            return self._fetch_once(sample)

        return self.client.retrying(attempt)

    def _require_same_server(self) -> None:
        """Raise unless the server still gives the same features for the sample that `probe` kept.

        A server may have restarted with another model or other taps.
        """
        if self._first_probe is None:
            return
        sample, first_features = self._first_probe
        features = self._fetch_once(sample).features
        error_by_layer = relative_errors(features, first_features, num_states=len(self.layers))
        require(
            error_by_layer.max() <= FEATURE_TOLERANCE,
            f"{self.client.url} now runs another model or other taps than at the start",
            ServerError,
        )

    def _fetch_once(self, sample: Sample) -> Served:
        tokens = sample.tokens.tolist()
        body = {
            "model": self._model_name,
            "prompt": tokens,
            "max_tokens": 1,
            "temperature": 0,
            "return_token_ids": True,
            # A new salt turns off the server's prefix cache. The file would lack the hidden states
            # of any tokens that were found in that cache.
            "cache_salt": uuid.uuid4().hex,
        }
        reply = self.client.call("/v1/completions", _Completion, body)
        tensors = self._take_file(reply.path)
        if tokens != reply.prompt_ids or tokens != tensors["token_ids"].tolist():
            raise Fault(f"gave the states of other tokens than those of {sample.location}")

        states = tensors["hidden_states"]  # [length, layers, hidden]
        self._check_states(states, sample)
        # vLLM gives the last hidden state before the target's final norm, but a feature needs it
        # after that norm.
        states[:, -1] = self._target.last_norm(states[:, -1].float())
        return Served(states.flatten(1), reply.new_ids[0] if reply.new_ids else None)

    def _check_states(self, states: Tensor, sample: Sample) -> None:
        shape = list(states.shape[1:])
        needed_shape = [len(self.layers), self._target.shape.hidden_size]
        require(
            shape == needed_shape,
            f"{self.client.url} gives states of the shape {shape} for a token, and this run needs "
            f"{needed_shape}; serve {self._target.name} with {TAPS_SETTING} {self.layers}",
            ServerError,
        )
        if len(states) != len(sample.tokens) or not states.isfinite().all():
            raise Fault(f"gave states of {sample.location} that are cut short or not finite")

    def _take_file(self, name: str) -> dict[str, Tensor]:
        """Wait for the file that the server has named, read it, and remove it.

        Whatever the server names, only a file of hidden states inside our folder is removed.
        """
        path = Path(name).resolve()
        lock_path = Path(f"{name}.lock").resolve()
        require(
            path.is_relative_to(self._folder) and lock_path.is_relative_to(self._folder),
            f"{self.client.url} names the file {name[:_MAX_QUOTED_CHARACTERS]!r}, which is outside "
            f"{self._folder}; give its shared_storage_path as --feature-dir",
            ServerError,
        )

        deadline = time.monotonic() + self.client.timeout
        tensors = _read_if_written(path, lock_path)
        while tensors is None:
            if time.monotonic() > deadline:
                raise Fault(f"did not write {path}, or its disk is not shared with this rank")
            time.sleep(_POLLING_SECONDS)
            tensors = _read_if_written(path, lock_path)

        if "token_ids" not in tensors or "hidden_states" not in tensors:
            raise Fault(f"named {path}, which does not hold hidden states")
        path.unlink()
        lock_path.unlink(missing_ok=True)
        return tensors


def _read_if_written(path: Path, lock_path: Path) -> dict[str, Tensor] | None:
    """Return the tensors in `path`, or None if the server has not finished writing that file."""
    try:
        # The server holds a lock on `lock_path` while it writes. `flock` then raises
        # `BlockingIOError`.
        with suppress(FileNotFoundError), lock_path.open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return load(path.read_bytes()) if path.is_file() else None
    except BlockingIOError:
        return None
    except SafetensorError:
        raise Fault(f"wrote a damaged file, {path}") from None
