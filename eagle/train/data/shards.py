"""A folder of feature shards (format: docs/reference/formats.md). A conversation is found by
its tokens.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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
SHARD_SAMPLES = 32
_NAME_LENGTH = 24
_STORED_TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


class _Shard(NamedTuple):
    path: Path
    parts: int  # The number of its taps, plus one for the last state.
    wanted: list[int]  # The parts that this run reads.


class Shards:
    """Reads the shards that match one target and one type, and that hold at least `taps`."""

    def __init__(
        self, folder: Path, identity: dict[str, str], taps: Sequence[int], dtype: str
    ) -> None:
        self.folder, self._taps, self._dtype = folder, tuple(taps), dtype
        # The template does not matter here, because a conversation is found by its tokens.
        self._made_by = dict(identity)
        self._made_by.pop("tokenizer_or_chat_template", None)
        self._seen: set[Path] = set()
        self._places: dict[bytes, tuple[_Shard, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Find the shards that other processes have written."""
        paths = set(self.folder.glob("[0-9a-f]" * _NAME_LENGTH + ".safetensors"))
        for path in sorted(paths - self._seen):
            self._take_in(path)

    def __contains__(self, sample: Sample) -> bool:
        return _key(sample.key) in self._places

    def read(self, sample: Sample) -> Tensor:
        shard, place = self._places[_key(sample.key)]
        with safe_open(shard.path, "pt") as file:
            parts = file.get_tensor(f"{place}.features").unflatten(1, (shard.parts, -1))
        return checked(parts[:, shard.wanted].flatten(1).float(), sample, f"; delete {shard.path}")

    def narrowed(self, features: Tensor, sample: Sample) -> Tensor:
        """Convert features to the type in which they are stored."""
        advice = f" in {self._dtype}; try --feature-dtype bfloat16"
        return checked(features.to("cpu", getattr(torch, self._dtype)), sample, advice)

    def write(self, captured: Sequence[tuple[Sample, Tensor]]) -> None:
        """Write one shard of `narrowed` features. Its name is a hash of what determines them."""
        tensors: dict[str, Tensor] = {}
        for place, (sample, features) in enumerate(captured):
            tensors |= {f"{place}.features": features, f"{place}.tokens": sample.key}
        digests = "".join(sample.digest() for sample, _ in captured)
        contents = f"{self._made_by}{digests}{self._taps}{self._dtype}"
        name = hashlib.sha256(contents.encode()).hexdigest()[:_NAME_LENGTH]
        metadata = {
            "format_version": str(FORMAT_VERSION),
            **self._made_by,
            "taps": str(list(self._taps)),
        }
        path = self.folder / f"{name}.safetensors"
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata)
        self._take_in(path)

    def _take_in(self, path: Path) -> None:
        self._seen.add(path)
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = metadata.get("format_version")
                require(
                    version == str(FORMAT_VERSION),
                    f"{path} has feature format {version}, which this version cannot read; "
                    "upgrade eagle-tree",
                )
                taps = json.loads(metadata["taps"])
                made_by = self._made_by | shard_options(metadata) | {"target": metadata["target"]}
                if (
                    changed_keys(self._made_by, made_by)
                    or file.get_slice("0.features").get_dtype() != _STORED_TYPES[self._dtype]
                    or {*self._taps} - {*taps}
                ):
                    return
                shard = _Shard(path, len(taps) + 1, [*map(taps.index, self._taps), len(taps)])
                for place in range(len(file.keys()) // 2):
                    self._places[_key(file.get_tensor(f"{place}.tokens"))] = shard, place
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError):
            raise EagleError(f"{path} is damaged; delete it, and it is captured again") from None


def checked(features: Tensor, sample: Sample, advice: str = "") -> Tensor:
    finite = all(extreme.isfinite() for extreme in features.aminmax())
    require(finite, f"the features of {sample.where} are not finite{advice}")
    return features


def _key(tokens: Tensor) -> bytes:
    return hashlib.blake2b(tokens.numpy().tobytes(), digest_size=16).digest()
