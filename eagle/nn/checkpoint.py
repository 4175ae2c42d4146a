"""Read the tensors of a model's folder, one at a time."""

import gzip
import hashlib
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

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


class Checkpoint:
    """The tensors in a folder, from safetensors or weights-only pickles, in one or many files."""

    def __init__(
        self, folder: Path, choices: Sequence[str] = WEIGHT_FILES, *, is_partial: bool = False
    ) -> None:
        """A partial checkpoint may lack some of its shards."""
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, Tensor] = {}
        self._is_floating: dict[str, bool] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        files = [each for each in weight_files(folder, choices) if each.exists() or not is_partial]
        require(files, f"{folder} has no {choices[0]}, nor weights under another known name")
        for file in files:
            (self._add_file if file.suffix == ".safetensors" else self._add_pickle)(file)
        # Older checkpoints also store RoPE's frequencies. They are ignored, and recomputed.
        self.shapes = {
            k: v for k, v in self.shapes.items() if not k.endswith("rotary_emb.inv_freq")
        }

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """Read a tensor, or its first rows."""
        rows = rows if self.shapes.get(name) else None  # A scalar has no rows.
        if self._unpickled:
            return self._unpickled[name] if rows is None else self._unpickled[name][:rows]
        # The file is opened for each read, because an open mapping would keep it all in memory.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[:rows]
            return tensor

    def require_floating(self, names: Iterable[str]) -> None:
        """Quantized weights mean nothing without their scales."""
        found = [name for name in names if not self._is_floating[name]]
        require(
            not found,
            f"{self.folder} holds quantized weights without a quantization_config that says how "
            f"to read them: {some_of(found)}",
        )

    def fingerprint(self) -> str:
        """Hash one row of each tensor. Sharding, or a wider type, does not change the result."""
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            digest.update(name.encode() + self.read(name, rows=1).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def digest(self, *others: Tensor) -> str:
        """Hash every weight, as `fingerprint` hashes some, and any `others` from other files."""
        own = self._digest_of_files()
        extra = b"".join(each.float().numpy().tobytes() for each in others)
        return hashlib.sha256(own.encode() + extra).hexdigest()[:16] if others else own

    def _digest_of_files(self) -> str:
        """A large model's result is cached."""
        files = [(file.resolve(), file.stat()) for file in sorted(set(self._files.values()))]
        stamps = [(file, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for file, each in files]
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
        if sum(each.st_size for _, each in files) > _QUICK_TO_HASH:
            with suppress(OSError), atomic(cached) as scratch:
                scratch.write_text(digest.hexdigest()[:16], "ascii")
        return digest.hexdigest()[:16]

    def _add_pickle(self, path: Path) -> None:
        for name, tensor in _unpickle(path).items():
            self._files[name], self._unpickled[name] = path, tensor
            self.shapes[name] = tuple(tensor.shape)
            self._is_floating[name] = tensor.is_floating_point() and tensor.itemsize > 1

    def _add_file(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._files[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._is_floating[name] = file.get_slice(name).get_dtype() in _FLOATING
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
