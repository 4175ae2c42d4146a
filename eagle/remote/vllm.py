"""Get text and hidden states from a vLLM server that runs its `extract_hidden_states` method.

For every request, the server writes the prompt's hidden states to a file on a shared disk, and its
reply names that file. The file is then read and removed. The server returns the states of some of
the target's layers, which are called *taps*. They are fixed when it starts.

A server may restart with another model or other taps, and no reply would say so. So the states of
one short text, the *probe*, are kept from the start, and are fetched again after every fault.
"""

import fcntl
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import AliasPath, BaseModel, Field, RootModel
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from eagle.core.tensors import FEATURE_TOLERANCE, relative_errors
from eagle.errors import ServerError, require
from eagle.options import ServerOptions
from eagle.remote.client import Client, Fault

T = TypeVar("T")

TAPS_SETTING = "eagle_aux_hidden_state_layer_ids"  # vLLM's config lists its taps under this key.

_STATES_TIMEOUT_SECONDS = 120.0
_ANSWER_TIMEOUT_SECONDS = 3600.0  # An answer with a long thought can take most of this.
_FLOAT32_TOLERANCE = 0.01
_POLLING_SECONDS = 0.01
_MAX_QUOTED_CHARACTERS = 200


def tolerance_for(states: Tensor) -> float:
    """Return how far a server's states may move, relative to their size, through rounding alone."""
    return _FLOAT32_TOLERANCE if states.dtype == torch.float32 else FEATURE_TOLERANCE


class _Completion(BaseModel):
    """The fields that are read from vLLM's reply to /v1/completions."""

    path: str | None = Field(
        None, validation_alias=AliasPath("kv_transfer_params", "hidden_states_path")
    )
    prompt_ids: list[int] = Field(validation_alias=AliasPath("choices", 0, "prompt_token_ids"))
    new_ids: list[int] = Field([], validation_alias=AliasPath("choices", 0, "token_ids"))


class Served(NamedTuple):
    """What the server gave for one text."""

    states: Tensor
    """The hidden states [tokens, taps, hidden]. vLLM gives the last before the final norm."""
    greedy_token: int | None
    """The token that the server chose after the text, if it said which."""


class VllmServer:
    """A server that writes its files under `folder`. Several threads may use it at once.

    Call `probe` before anything else.
    """

    def __init__(self, options: ServerOptions, folder: Path | None) -> None:
        self._client = Client(options, _STATES_TIMEOUT_SECONDS)
        self._answer_client = Client(options, _ANSWER_TIMEOUT_SECONDS)
        self.url = self._client.url
        self._folder = Path(tempfile.gettempdir() if folder is None else folder).resolve()
        self._probe: tuple[list[int], Tensor] | None = None

    @cached_property
    def model(self) -> str:
        """The name under which the server knows its model."""
        return self._client.model()

    @cached_property
    def source(self) -> str:
        """The folder or the Hub id that the server loaded its model from."""
        return self._client.source_of(self.model)

    @cached_property
    def context_length(self) -> int | None:
        """The server's --max-model-len, if it states that."""
        return self._client.context_length(self.model)

    def probe(self, tokens: Sequence[int], label: str) -> Served:
        """Connect to the server, and fetch and keep the states of a short text."""
        _ = self.model
        served = self.read(tokens, label)
        self._probe = (list(tokens), served.states.clone())
        return served

    def read(self, tokens: Sequence[int], label: str) -> Served:
        """Fetch the states of a text, which error messages call `label`."""
        return self._retrying(lambda: self._read_once(list(tokens), label))

    def complete(
        self, prompt: Sequence[int], fields: dict[str, Any], check: Callable[[list[int]], None]
    ) -> list[int]:
        """Return the tokens with which the server continues `prompt` under the request's `fields`.

        `check` must raise a `Fault` for tokens that cannot be right.
        """

        def attempt() -> list[int]:
            reply, _ = self._request(self._answer_client, list(prompt), fields)
            if reply.prompt_ids != list(prompt):
                raise Fault("answered another prompt than the one that it was sent")
            check(reply.new_ids)
            return reply.new_ids

        return self._retrying(attempt)

    def require_unchanged(self) -> None:
        """Raise unless the server still gives the states that it first gave for the probe."""
        self._client.retrying(self._compare_with_probe)

    def stated_taps(self) -> list[int] | None:
        """Return the taps in the server's config, which vLLM shows only in its development mode."""
        try:
            config = self._client.call("/server_info?config_format=json", RootModel[Any]).root
        except (ServerError, Fault):
            return None

        # The setting is searched for at any depth of the config.
        unvisited = [config]
        while unvisited:
            section = unvisited.pop()
            if not isinstance(section, dict):
                continue
            taps = section.get(TAPS_SETTING)
            if isinstance(taps, list) and taps and all(type(tap) is int for tap in taps):
                return sorted(taps)  # vLLM returns the states in the order of their layers.
            unvisited.extend(section.values())
        return None

    def _retrying(self, attempt: Callable[[], T]) -> T:
        is_retry = False

        def checked_attempt() -> T:
            nonlocal is_retry
            if is_retry:
                self._compare_with_probe()
            is_retry = True
            return attempt()

        return self._client.retrying(checked_attempt)

    def _compare_with_probe(self) -> None:
        if self._probe is None:
            return
        tokens, first_states = self._probe
        states = self._read_once(tokens, "the probe").states
        errors = relative_errors(states.flatten(1), first_states.flatten(1), states.shape[1])
        self._require_same(bool(errors.max() <= tolerance_for(states)))

    def _require_same(self, is_same: bool) -> None:
        message = f"{self.url} now runs another model or other taps than at the start"
        require(is_same, message, ServerError)

    def _read_once(self, tokens: list[int], label: str) -> Served:
        reply, tensors = self._request(self._client, tokens, {"max_tokens": 1, "temperature": 0})
        if tokens != reply.prompt_ids or tokens != tensors["token_ids"].tolist():
            raise Fault(f"gave the states of other tokens than those of {label}")

        states = tensors["hidden_states"]
        if self._probe is not None:
            self._require_same(states.shape[1:] == self._probe[1].shape[1:])
        if states.dim() != 3 or len(states) != len(tokens) or not states.isfinite().all():
            raise Fault(f"gave states of {label} that are cut short or not finite")
        return Served(states, reply.new_ids[0] if reply.new_ids else None)

    def _request(
        self, client: Client, prompt: list[int], fields: dict[str, Any]
    ) -> tuple[_Completion, dict[str, Tensor]]:
        body = {
            "model": self.model,
            "prompt": prompt,
            **fields,
            "return_token_ids": True,
            # A new salt turns off the server's prefix cache. The file would lack the hidden states
            # of any tokens that were found in that cache.
            "cache_salt": uuid.uuid4().hex,
        }
        reply = client.call("/v1/completions", _Completion, body)
        if reply.path is None:
            raise Fault(
                "named no file of hidden states in its kv_transfer_params, as vLLM does with its "
                "method extract_hidden_states"
            )
        try:
            return reply, self._take_file(reply.path)
        except PermissionError as error:
            raise ServerError(
                f"this user may not read or remove {error.filename}, which {self.url} wrote; run "
                "both as one user, or give that folder a group that both may write to"
            ) from None

    def _take_file(self, name: str) -> dict[str, Tensor]:
        """Wait for the file that the server has named, read it, and remove it.

        Whatever the server names, only a file of hidden states inside our folder is removed.
        """
        path = Path(name).resolve()
        lock_path = Path(f"{name}.lock").resolve()
        require(
            path.is_relative_to(self._folder) and lock_path.is_relative_to(self._folder),
            f"{self.url} names the file {name[:_MAX_QUOTED_CHARACTERS]!r}, which is outside "
            f"{self._folder}; give its shared_storage_path as --feature-dir",
            ServerError,
        )

        deadline = time.monotonic() + self._client.timeout
        tensors = _read_if_written(path, lock_path)
        while tensors is None:
            if time.monotonic() > deadline:
                raise Fault(f"did not write {path}, or its disk is not shared with this process")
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
