"""Read the tensors of a model's folder, one at a time, and hash them.

Opening a shard parses its whole header, which lists thousands of tensors in a model with experts.
So the shards that were read last stay open.

A checkpoint stands for the files as they were when it was opened. It refuses to read a file that
has been rewritten since, so that no model mixes two sets of weights and no hash describes weights
that did not run.
"""

import gzip
import hashlib
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.utils.files import atomic, cache_folder
from eagle.utils.records import read_json

_SAFETENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_MEDUSA_PICKLE = "medusa_lm_head.pt"
_MEDUSA_SAFETENSORS = "medusa_lm_head.safetensors"
_HASHED_AT_ONCE = 2**22  # In numbers.
_QUICK_TO_HASH = 2**26  # In bytes.
_OPEN_SHARDS = 16  # A process may open only so many files, and a model may have hundreds.
_FLOATING = ("F64", "F32", "F16", "BF16")
MASK_EMBEDDING = "mask_embedding.pt"  # A block head may keep its mask's embedding in this file.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# A folder's weights are in the first of these files that it has. An index names the shards.
WEIGHT_FILES = (_SAFETENSORS, INDEX, _MEDUSA_SAFETENSORS, _PICKLE_INDEX, _PICKLE, _MEDUSA_PICKLE)


def weight_files(folder: Path, choices: Sequence[str] = WEIGHT_FILES) -> list[Path]:
    first = next((folder / name for name in choices if (folder / name).exists()), None)
    if first is None:
        return []
    if first.suffix != ".json":
        return [first]
    return [folder / name for name in sorted({*weight_map(first).values()})]


class Stamp(NamedTuple):
    """What the file system says about a file. Writing to the file changes it."""

    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> "Stamp | None":
        """Return None if the file is missing."""
        try:
            status = path.stat()
        except OSError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns)


class Checkpoint:
    """The tensors in a folder, from safetensors or weights-only pickles, in one or many files."""

    def __init__(
        self, folder: Path, choices: Sequence[str] = WEIGHT_FILES, *, is_partial: bool = False
    ) -> None:
        """A partial checkpoint may lack some of its shards."""
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}  # The file that holds each tensor.
        self._unpickled: dict[str, Tensor] = {}
        self._is_floating: dict[str, bool] = {}
        self._open_shard = lru_cache(_OPEN_SHARDS)(_open_shard)
        files = [file for file in weight_files(folder, choices) if file.exists() or not is_partial]
        require(files, f"{folder} has no {choices[0]}, nor weights under another known name")
        self._stamps = {file: Stamp.of(file) for file in files}
        for file in files:
            if file.suffix == ".safetensors":
                self._add_safetensors(file)
            else:
                self._add_pickle(file)
        # Older checkpoints also store RoPE's frequencies. They are ignored, and recomputed.
        self.shapes = {
            name: shape
            for name, shape in self.shapes.items()
            if not name.endswith("rotary_emb.inv_freq")
        }

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """Read a tensor, or its first rows. The result does not change if its file does."""
        file = self._files[name]
        self._require_unchanged(file)
        if not self.shapes.get(name):  # A scalar has no rows.
            rows = None
        if self._unpickled:
            tensor = self._unpickled[name]
            return (tensor if rows is None else tensor[:rows]).clone()
        # A mapping that stays open keeps in memory all that was read through it. So whole tensors
        # are read with pread, which in turn cannot read a part of a tensor.
        if rows is None:
            return self._open_shard(file, "pread").get_tensor(name)
        return self._open_shard(file, "mmap").get_slice(name)[:rows].clone()

    def is_floating(self, name: str) -> bool:
        """Say whether a tensor holds plain numbers, and not integers or 8-bit floats."""
        return self._is_floating[name]

    def require_floating(self, names: Iterable[str]) -> None:
        """Quantized weights mean nothing without their scales."""
        quantized = [name for name in names if not self.is_floating(name)]
        require(
            not quantized,
            f"{self.folder} holds quantized weights without a quantization_config that says how "
            f"to read them: {some_of(quantized)}",
        )

    def require_unchanged(self) -> None:
        """Call this around any other reader of the same files."""
        for file in self._stamps:
            self._require_unchanged(file)

    def fingerprint(self) -> str:
        """Hash one row of each tensor. Sharding, or a wider type, does not change the result."""
        return self._fingerprint

    def digest(self, *others: Tensor) -> str:
        """Hash every weight, as `fingerprint` hashes some, and any `others` from other files."""
        if not others:
            return self._digest
        extra = b"".join(tensor.float().numpy().tobytes() for tensor in others)
        return hashlib.sha256(self._digest.encode() + extra).hexdigest()[:16]

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            digest.update(name.encode() + self.read(name, rows=1).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def _digest(self) -> str:
        """A large model's result is cached on disk, under its files' sizes and times."""
        files = [(file.resolve(), file.stat()) for file in self._unchanged_files()]
        stamps = [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in files]
        key = ascii((stamps, len(self.shapes)))  # An MTP head shares its files with its target.
        cached = cache_folder() / "digests" / hashlib.sha256(key.encode()).hexdigest()
        with suppress(OSError, UnicodeError):
            if re.fullmatch("[0-9a-f]{16}", known := cached.read_text("ascii")):
                return known
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            digest.update(name.encode())
            for part in self.read(name).flatten().split(_HASHED_AT_ONCE):
                digest.update(part.float().numpy().data)
        if sum(stat.st_size for _, stat in files) > _QUICK_TO_HASH:
            with suppress(OSError), atomic(cached) as scratch:
                scratch.write_text(digest.hexdigest()[:16], "ascii")
        return digest.hexdigest()[:16]

    def _unchanged_files(self) -> list[Path]:
        self.require_unchanged()
        return sorted(set(self._files.values()))

    def _require_unchanged(self, file: Path) -> None:
        if Stamp.of(file) != self._stamps[file]:
            raise EagleError(
                f"{file} has been rewritten or removed since it was opened, and this step must "
                "read it; load the model again"
            )

    def _add_pickle(self, path: Path) -> None:
        for name, tensor in _unpickle(path).items():
            self._files[name] = path
            self._unpickled[name] = tensor
            self.shapes[name] = tuple(tensor.shape)
            self._is_floating[name] = tensor.is_floating_point() and tensor.itemsize > 1

    def _add_safetensors(self, path: Path) -> None:
        shard = self._open_shard(path, "mmap")
        for name in shard.keys():  # noqa: SIM118 (not a dict)
            header = shard.get_slice(name)
            self._files[name] = path
            self.shapes[name] = tuple(header.get_shape())
            self._is_floating[name] = header.get_dtype() in _FLOATING


class CheckpointView(Checkpoint):
    """Tensors that are made from those of another checkpoint. A subclass defines `read`."""

    def __init__(self, stored: Checkpoint, sources: dict[str, str]) -> None:
        """`sources` names, for each tensor of the view, a stored tensor that it is made from."""
        self.folder = stored.folder
        self._stored = stored
        self._stamps = stored._stamps
        self._files = {name: stored._files[source] for name, source in sources.items()}


def _open_shard(path: Path, backend: str) -> Any:
    try:
        return safe_open(path, "pt", backend=backend)
    except (OSError, SafetensorError) as error:
        raise EagleError(f"{path} is missing or damaged: {error}") from None


def weight_map(index: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor."""
    fields = read_json(index)
    shards = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(shards, dict):
        raise EagleError(f"{index} has no weight_map")
    return {name: str(file) for name, file in shards.items()}


def load_weights_only(path: Path, *, mmap: bool = False) -> Any:
    """Unpickle tensors and plain containers. No code from the file is run."""
    try:
        source = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except (
        pickle.UnpicklingError,
        zlib.error,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
    ):
        raise EagleError(
            f"{path} is missing or damaged, or holds more than plain tensors"
        ) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    tensors = load_weights_only(path, mmap=zipfile.is_zipfile(path))
    require(
        isinstance(tensors, dict) and all(isinstance(each, Tensor) for each in tensors.values()),
        f"{path} must hold a dictionary of tensors",
    )
    return dict(tensors)
