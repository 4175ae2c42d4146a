"""Features from vLLM's `extract_hidden_states` method, fetched ahead of the step that needs them.

The server writes each conversation's states to a file, and its reply names that file.
"""

import fcntl
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasPath, BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from eagle.errors import ServerError, require
from eagle.models.outer import OuterTarget
from eagle.train.client import Client, Fault
from eagle.train.data.corpus import Sample
from eagle.train.data.features import SAME, Features, relative_errors
from eagle.train.options import ServerOptions

_TIMEOUT = 120.0  # In seconds.
_AT_ONCE = 8  # The requests that each rank keeps open.


class _Completion(BaseModel):
    path: str = Field(validation_alias=AliasPath("kv_transfer_params", "hidden_states_path"))
    prompt: list[int] = Field(validation_alias=AliasPath("choices", 0, "prompt_token_ids"))
    written: list[int] = Field([], validation_alias=AliasPath("choices", 0, "token_ids"))


class Served(NamedTuple):
    features: Tensor  # They have the server's own type.
    token: int | None  # The server's greedy token after the conversation.


class ServedFeatures(Features):
    reads_ahead = True

    def __init__(
        self, target: OuterTarget, taps: Sequence[int], options: ServerOptions, folder: Path | None
    ) -> None:
        self.client, self._target = Client(options, _TIMEOUT), target
        self.layers = [*taps, target.shape.layers]  # The server must list these as its taps.
        self._folder = (folder or Path(tempfile.gettempdir())).resolve()
        self._patience = options.server_timeout or _TIMEOUT
        self._model: str | None = None
        self._pool: ThreadPool | None = None
        self._pending: dict[int, AsyncResult[Served]] = {}
        self._probed: tuple[Sample, Tensor] | None = None

    def probe(self, sample: Sample) -> Served:
        """Read a short text. After any later fault, the server must give the same for it again."""
        self._model, _ = self.client.model(), self._target.last_norm
        served = self.fetch(sample)
        self._probed = sample, served.features.float()
        return served

    def request(self, samples: Sequence[Sample]) -> None:
        # Its threads are daemons, so a stalled server cannot keep an interrupted run alive.
        self._pool = self._pool or ThreadPool(_AT_ONCE)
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
        """The server's files of the requests that are open are still read and removed."""
        if self._pool:
            self._pool.close()
            deadline = time.monotonic() + 5
            for result in self._pending.values():
                result.wait(max(0, deadline - time.monotonic()))

    def fetch(self, sample: Sample) -> Served:
        attempts: list[None] = []

        def attempt() -> Served:
            attempts.append(None)
            if len(attempts) > 1 and self._probed:  # It may have restarted with other options.
                now, before = self._attempt(self._probed[0]).features, self._probed[1]
                require(
                    relative_errors(now, before, len(self.layers)).max() <= SAME,
                    f"{self.client.url} now runs another model or other taps than at the start",
                    ServerError,
                )
            return self._attempt(sample)

        return self.client.retrying(attempt)

    def _attempt(self, sample: Sample) -> Served:
        ids = sample.tokens.tolist()
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "temperature": 0}
        # A prefix that the server has in its cache would be left out of the file.
        body |= {"return_token_ids": True, "cache_salt": uuid.uuid4().hex}
        reply = self.client.call("/v1/completions", _Completion, body)
        stored = self._take_file(reply.path)
        if ids != reply.prompt or ids != stored["token_ids"].tolist():
            raise Fault(f"gave the states of other tokens than those of {sample.where}")
        states, shape = stored["hidden_states"], [len(self.layers), self._target.shape.hidden_size]
        require(
            list(states.shape[1:]) == shape,
            f"{self.client.url} gives states of the shape {list(states.shape[1:])} for a token, "
            f"and this run needs {shape}; serve {self._target.name} with "
            f"eagle_aux_hidden_state_layer_ids {self.layers}",
            ServerError,
        )
        if len(states) != len(ids) or not states.isfinite().all():
            raise Fault(f"gave states of {sample.where} that are cut short or not finite")
        states[:, -1] = self._target.last_norm(states[:, -1].float())  # vLLM taps before that norm.
        return Served(states.flatten(1), next(iter(reply.written), None))

    def _take_file(self, name: str) -> dict[str, Any]:
        """Read and remove the server's file. Nothing else is touched, whatever the server names."""
        path, lock = Path(name).resolve(), Path(f"{name}.lock").resolve()
        require(
            path.is_relative_to(self._folder) and lock.is_relative_to(self._folder),
            f"{self.client.url} names the file {name[:200]!r}, which is outside {self._folder}; "
            "give its shared_storage_path as --feature-dir",
            ServerError,
        )
        deadline = time.monotonic() + self._patience
        while (stored := _read_if_written(path, lock)) is None:
            if time.monotonic() > deadline:
                raise Fault(f"did not write {path}, or its disk is not shared with this rank")
            time.sleep(0.01)
        if not {"token_ids", "hidden_states"} <= stored.keys():
            raise Fault(f"named {path}, which does not hold hidden states")
        path.unlink()
        lock.unlink(missing_ok=True)
        return stored


def _read_if_written(path: Path, lock: Path) -> dict[str, Tensor] | None:
    """The server holds a flock for as long as it writes."""
    try:
        with suppress(FileNotFoundError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return load(path.read_bytes()) if path.is_file() else None
    except BlockingIOError:
        return None
    except SafetensorError:
        raise Fault(f"wrote a damaged file, {path}") from None
