"""Read the tensors of a model's folder, one at a time, and hash them.

Opening a shard parses its whole header, which lists thousands of tensors in a model with experts.
So the most recently read shards are kept open.

A `Checkpoint` stands for the files as they were when it was opened. It refuses to read a file that
has been rewritten since. Otherwise a model could mix two sets of weights, or a hash could describe
weights that never ran.
"""

import gzip
import hashlib
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.utils.records import read_json
from eagle.utils.remembering import remembered

_SAFETENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_MEDUSA_PICKLE = "medusa_lm_head.pt"
_MEDUSA_SAFETENSORS = "medusa_lm_head.safetensors"
_HASHED_AT_ONCE = 2**22  # Hashing converts this many numbers to float32 at a time.
_QUICK_TO_HASH = 2**26  # A checkpoint's hash is cached on disk only above this many bytes.
HASH_LENGTH = 16  # A hash is cut to this many hexadecimal digits.
# At most this many shards stay open. A model may have hundreds, and a process may open only a
# limited number of files.
_OPEN_SHARDS = 16
_FLOATING_TYPES = ("F64", "F32", "F16", "BF16")
# A damaged or foreign pickle may raise any of these errors.
_UNPICKLING_ERRORS = (
    pickle.UnpicklingError,
    zlib.error,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
)
# A head that drafts from mask tokens, such as DFlash, may keep that token's embedding in this file.
MASK_EMBEDDING = "mask_embedding.pt"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# A folder's weights are in the first of these files that it has. An index names the shards.
WEIGHT_FILES = (_SAFETENSORS, INDEX, _MEDUSA_SAFETENSORS, _PICKLE_INDEX, _PICKLE, _MEDUSA_PICKLE)


def weight_files(folder: Path, choices: Sequence[str] = WEIGHT_FILES) -> list[Path]:
    """Return the first file of `choices` that `folder` has. For an index, return its shards."""
    for choice in choices:
        path = folder / choice
        if not path.exists():
            continue
        if path.suffix != ".json":
            return [path]
        shard_names = set(weight_map(path).values())
        return [folder / name for name in sorted(shard_names)]
    return []


class Stamp(NamedTuple):
    """A file's size and time of modification, which show whether it has been written to."""

    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> "Stamp | None":
        """Return a file's present stamp, or None if the file is missing."""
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
        """Open the first of the files `choices` that `folder` has, and list its tensors.

        With `is_partial`, shards that are missing are left out, and are not an error.
        """
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}  # This maps each tensor's name to the file that holds it.
        self._unpickled: dict[str, Tensor] = {}
        self._is_floating: dict[str, bool] = {}
        self.type_names: dict[str, str] = {}  # These are safetensors' names, such as "BF16".
        self._open_shard = lru_cache(_OPEN_SHARDS)(_open_shard)

        files = weight_files(folder, choices)
        if is_partial:
            files = [file for file in files if file.exists()]
        require(files, f"{folder} has no {choices[0]}, nor weights under another known name")

        self._stamps = {file: Stamp.of(file) for file in files}
        for file in files:
            if file.suffix == ".safetensors":
                self._add_safetensors(file)
            else:
                self._add_pickle(file)

        # Older checkpoints also store RoPE's frequencies. Those are computed, not loaded.
        self.shapes = {
            name: shape
            for name, shape in self.shapes.items()
            if not name.endswith("rotary_emb.inv_freq")
        }

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """Read a tensor, or only its first `rows`, into memory that is not tied to its file."""
        file = self._files[name]
        self._require_unchanged(file)
        if not self.shapes.get(name):  # A scalar has no rows.
            rows = None

        if self._unpickled:
            tensor = self._unpickled[name]
            if rows is not None:
                tensor = tensor[:rows]
            return tensor.clone()

        # Everything read through a memory map stays in RAM while the map is open. So a whole tensor
        # is read with pread. The pread back end cannot read a slice, so slices use a map.
        if rows is None:
            return self._open_shard(file, "pread").get_tensor(name)
        return self._open_shard(file, "mmap").get_slice(name)[:rows].clone()

    def read_quantized(self, name: str) -> Tensor:
        """Do what `read` does, but return a `QuantizedTensor` if the tensor has that form."""
        return self.read(name)

    def is_quantized(self, name: str) -> bool:
        """Say whether `read` dequantizes a tensor."""
        return False

    def is_filler(self, name: str) -> bool:
        """Say whether a tensor changes nothing, so that a model need not have a place for it."""
        return False

    def restricted(self, is_kept: Callable[[str], bool]) -> "Checkpoint":
        """Return this checkpoint with only the tensors whose names `is_kept` accepts."""
        subset = copy(self)
        subset.shapes = {name: shape for name, shape in self.shapes.items() if is_kept(name)}
        return subset

    def is_floating(self, name: str) -> bool:
        """Say whether a tensor holds floats of 16 bits or more, as unquantized weights do."""
        return self._is_floating[name]

    def require_floating(self, names: Iterable[str]) -> None:
        """Refuse quantized tensors among `names`, which mean nothing without their scales."""
        quantized = [name for name in names if not self.is_floating(name)]
        require(
            not quantized,
            f"{self.folder} holds quantized weights without a quantization_config that says how "
            f"to read them: {some_of(quantized)}",
        )

    def require_unchanged(self) -> None:
        """Raise an error if any file has changed since the checkpoint was opened.

        `read` checks this by itself. Call this method before and after other code, such as
        transformers, reads the same files.
        """
        for file in self._stamps:
            self._require_unchanged(file)

    def fingerprint(self) -> str:
        """Return a quick hash of the weights, from the name and the first row of each tensor.

        The result does not depend on how the weights are sharded, or on whether they were widened,
        say from bfloat16 to float32.
        """
        return self._fingerprint

    def digest(self, *others: Tensor) -> str:
        """Return a hash of all the weights, and of any `others` that come from other files."""
        if not others:
            return self._digest
        hasher = hashlib.sha256(self._digest.encode())
        for tensor in others:
            hasher.update(tensor.float().numpy().tobytes())
        return hasher.hexdigest()[:HASH_LENGTH]

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_of((name, self.read(name, rows=1)) for name in sorted(self.shapes))

    @cached_property
    def _digest(self) -> str:
        """The hash of all the weights. A large model takes long, so its hash is cached on disk."""
        self.require_unchanged()
        files = sorted(set(self._files.values()))
        is_in_memory = not self._stamps
        if is_in_memory or sum(file.stat().st_size for file in files) <= _QUICK_TO_HASH:
            return self._hash_all_weights()

        stamps = []
        for file in files:
            status = file.stat()
            stamps.append((file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        # An MTP head is stored in its target's files, so the two have the same stamps. The key
        # includes the number of tensors to tell them apart.
        return remembered("digests", (stamps, len(self.shapes)), self._hash_all_weights)

    def _hash_all_weights(self) -> str:
        hasher = hashlib.sha256()
        for name in sorted(self.shapes):
            hasher.update(name.encode())
            for part in self.read(name).flatten().split(_HASHED_AT_ONCE):
                hasher.update(part.float().numpy().data)
        return hasher.hexdigest()[:HASH_LENGTH]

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
            self.type_names[name] = header.get_dtype()
            self._is_floating[name] = header.get_dtype() in _FLOATING_TYPES


class CheckpointView(Checkpoint):
    """A checkpoint whose tensors are made from another one's.

    A subclass must define `read` and set `shapes`.
    """

    def __init__(self, stored: Checkpoint, sources: dict[str, str]) -> None:
        """`sources` maps each tensor of this view to a tensor of `stored` that it is made from."""
        self.folder = stored.folder
        self._stored = stored
        # The stamps are the files' sizes and times at opening, by which a rewrite is noticed.
        self._stamps = stored._stamps
        self._files = {name: stored._files[source] for name, source in sources.items()}


def fingerprint_of(first_rows: Iterable[tuple[str, Tensor]]) -> str:
    """Hash each tensor's name and first row, which is quick and still tells models apart."""
    hasher = hashlib.sha256()
    for name, first_row in first_rows:
        hasher.update(name.encode())
        hasher.update(first_row.float().numpy().tobytes())
    return hasher.hexdigest()[:HASH_LENGTH]


def _open_shard(path: Path, backend: str) -> Any:
    try:
        return safe_open(path, "pt", backend=backend)
    except (OSError, SafetensorError) as error:
        raise EagleError(f"{path} is missing or damaged: {error}") from None


def weight_map(index: Path) -> dict[str, str]:
    """Read an index of shards, and return the name of the file that holds each tensor."""
    fields = read_json(index)
    shards = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(shards, dict):
        raise EagleError(f"{index} has no weight_map")
    return {name: str(file) for name, file in shards.items()}


def load_weights_only(path: Path, *, mmap: bool = False) -> Any:
    """Unpickle tensors and plain containers. No code from the file is run."""
    try:
        source: Path | io.BytesIO = path
        if path.suffix == ".gz":
            source = io.BytesIO(gzip.decompress(path.read_bytes()))
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except _UNPICKLING_ERRORS:
        raise EagleError(
            f"{path} is missing or damaged, or holds more than plain tensors"
        ) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    can_be_mapped = zipfile.is_zipfile(path)  # torch's oldest format is not a zip file.
    tensors = load_weights_only(path, mmap=can_be_mapped)
    require(
        isinstance(tensors, dict) and all(isinstance(value, Tensor) for value in tensors.values()),
        f"{path} must hold a dictionary of tensors",
    )
    return dict(tensors)
