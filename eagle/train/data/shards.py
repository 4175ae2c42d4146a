"""A folder of cached features, in safetensors files that are called shards.

A shard holds up to 32 samples, as the tensors `N.tokens` and `N.features`. Its features are the
inputs of some of the target's layers, the *taps*, and then the last hidden state. A sample is
looked up by its tokens, so runs with other data, other splits or fewer taps can share one folder.
Shards that another target wrote are ignored. docs/reference/formats.md describes the files.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.migrations import shard_options
from eagle.train.data.corpus import Sample
from eagle.utils.files import atomic
from eagle.utils.records import changed_keys

FORMAT_VERSION = 1
SAMPLES_PER_SHARD = 32
_NAME_LENGTH = 24  # A shard's name is this many hexadecimal digits.
_SAFETENSORS_TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


class _Shard(NamedTuple):
    """A shard that this run can read."""

    path: Path
    num_states: int
    """How many hidden states the shard stores for each token: one for each tap, plus the last."""
    needed_states: list[int]
    """The indices of the states that this run reads."""


class Shards:
    """The shards in `folder` that match `identity` and `dtype`, and hold all of `taps`.

    `identity` identifies the target.
    """

    def __init__(
        self, folder: Path, identity: dict[str, str], taps: Sequence[int], dtype: str
    ) -> None:
        self.folder = folder
        self._taps = tuple(taps)
        self._dtype = dtype
        # The tokenizer and the chat template need not match, because a sample is looked up by its
        # tokens.
        self._identity = dict(identity)
        self._identity.pop("tokenizer_or_chat_template", None)

        self._indexed_paths: set[Path] = set()
        # This maps a hash of each cached sample to its shard, and to its number in that shard.
        self._index: dict[bytes, tuple[_Shard, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Find the shards that other processes have written."""
        paths = set(self.folder.glob("[0-9a-f]" * _NAME_LENGTH + ".safetensors"))
        for path in sorted(paths - self._indexed_paths):
            self._add_to_index(path)

    def __contains__(self, sample: Sample) -> bool:
        return _hash_of(sample.cache_key) in self._index

    def read(self, sample: Sample) -> Tensor:
        """Return a cached sample's features in float32, with only the taps that this run reads."""
        shard, number = self._index[_hash_of(sample.cache_key)]
        with safe_open(shard.path, "pt") as file:
            stored = file.get_tensor(f"{number}.features")
        states = stored.unflatten(1, (shard.num_states, -1))
        features = states[:, shard.needed_states].flatten(1).float()
        require_finite(features, sample, f"; delete {shard.path}")
        return features

    def in_stored_type(self, features: Tensor, sample: Sample) -> Tensor:
        """Return `features` on the CPU in the shards' type, or raise if they overflow that type."""
        converted = features.to("cpu", getattr(torch, self._dtype))
        require_finite(converted, sample, f" in {self._dtype}; try --feature-dtype bfloat16")
        return converted

    def write(self, captured: Sequence[tuple[Sample, Tensor]]) -> None:
        """Write one shard of samples, each with its features as `in_stored_type` returns them."""
        tensors: dict[str, Tensor] = {}
        for number, (sample, features) in enumerate(captured):
            tensors[f"{number}.features"] = features
            # `cache_key` is the token ids, with a hash of any source text or audio in front.
            tensors[f"{number}.tokens"] = sample.cache_key
        metadata = {
            "format_version": str(FORMAT_VERSION),
            **self._identity,
            "taps": str(list(self._taps)),
        }

        # The name is a hash of all that determines the features, so equal shards get one name.
        sample_digests = "".join(sample.digest() for sample, _ in captured)
        description = f"{self._identity}{sample_digests}{self._taps}{self._dtype}"
        name = hashlib.sha256(description.encode()).hexdigest()[:_NAME_LENGTH]

        path = self.folder / f"{name}.safetensors"
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata)
        self._add_to_index(path)

    def _add_to_index(self, path: Path) -> None:
        """Note where each sample of a shard lies, unless this run cannot use the shard."""
        self._indexed_paths.add(path)
        try:
            with safe_open(path, "pt") as file:
                shard = self._usable_shard(path, file)
                if shard is None:
                    return
                num_samples = len(file.keys()) // 2  # Each sample has two tensors.
                for number in range(num_samples):
                    cache_key = file.get_tensor(f"{number}.tokens")
                    self._index[_hash_of(cache_key)] = (shard, number)
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError):
            raise EagleError(f"{path} is damaged; delete it, and it is captured again") from None

    def _usable_shard(self, path: Path, file: Any) -> _Shard | None:
        """Describe an open shard. Return None if it has another target or type, or lacks a tap."""
        metadata = file.metadata() or {}
        version = metadata.get("format_version")
        require(
            version == str(FORMAT_VERSION),
            f"{path} has feature format {version}, which this version cannot read; "
            "upgrade eagle-tree",
        )
        stored_taps = json.loads(metadata["taps"])

        # A shard's metadata must have the key "target". Any other key of the identity may be
        # missing, and is then assumed to match this run's.
        stored_identity = self._identity | shard_options(metadata) | {"target": metadata["target"]}
        if changed_keys(self._identity, stored_identity):
            return None
        if file.get_slice("0.features").get_dtype() != _SAFETENSORS_TYPES[self._dtype]:
            return None
        if not set(self._taps) <= set(stored_taps):
            return None

        tap_states = [stored_taps.index(tap) for tap in self._taps]
        last_state = len(stored_taps)
        return _Shard(path, num_states=last_state + 1, needed_states=[*tap_states, last_state])


def require_finite(features: Tensor, sample: Sample, advice: str = "") -> None:
    """Raise if `features` hold an infinity or a NaN. `advice` is appended to the message."""
    # An infinity or a NaN shows up in the minimum or the maximum. Testing only those two avoids
    # allocating a boolean tensor as large as `features`.
    is_finite = all(extreme.isfinite() for extreme in features.aminmax())
    require(is_finite, f"the features of {sample.location} are not finite{advice}")


def _hash_of(cache_key: Tensor) -> bytes:
    return hashlib.blake2b(cache_key.numpy().tobytes(), digest_size=16).digest()
