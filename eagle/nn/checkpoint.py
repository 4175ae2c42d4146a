"""Find a model's folder, and read its tensors one at a time."""

import gzip
import hashlib
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.utils.files import atomic, cache_folder
from eagle.utils.records import read_json

_SAFETENSORS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_MEDUSA_PICKLE = "medusa_lm_head.pt"
_MEDUSA_SAFETENSORS = "medusa_lm_head.safetensors"
_HASHED_AT_ONCE = 2**22  # In numbers.
_QUICK_TO_HASH = 2**26  # In bytes.
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


def locate(name: str) -> Path:
    """Return the folder of a local path or a Hub id, downloading what is missing."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        require(not folder.exists(), f"{name} is a file; give the folder that holds config.json")
        folder = _download(name, [*_SMALL_FILES, "model*.safetensors", _MEDUSA_SAFETENSORS])
        if not any(folder.glob("*.safetensors")):
            folder = _download(name, ["pytorch_model*.bin", _MEDUSA_PICKLE])
    require((folder / "config.json").is_file(), f"{name} has no config.json")
    return folder


def _download(name: str, patterns: Sequence[str]) -> Path:
    try:
        with disable_progress_bars() if _is_cached(name) else nullcontext():
            # A mirror may list one commit as main but serve another, so the served one is used.
            commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
            files = list(patterns)
            return Path(
                huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=files)
            )
    except HFValidationError:
        raise EagleError(f"{name} is not a folder, nor a Hub id like owner/model") from None
    except GatedRepoError:
        raise EagleError(
            f"{name} is a gated model; request access on its Hub page, and run `hf auth login`"
        ) from None
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise EagleError(f"{name} is not a folder, and the Hub did not serve it: {cause}") from None


def _is_cached(name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)


class Checkpoint:
    """The tensors in a folder, from safetensors or weights-only pickles, in one or many files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        if (folder / _SAFETENSORS).exists():
            self._add_file(folder / _SAFETENSORS)
        elif (folder / _INDEX).exists():
            for shard in _shard_names(folder / _INDEX):
                self._add_file(folder / shard)
        elif (folder / _MEDUSA_SAFETENSORS).exists():
            self._add_file(folder / _MEDUSA_SAFETENSORS)
        else:
            index = folder / _PICKLE_INDEX
            whole = [name for name in (_PICKLE, _MEDUSA_PICKLE) if (folder / name).exists()]
            require(index.exists() or whole, f"{folder} has no {_SAFETENSORS} or {_PICKLE}")
            for shard in _shard_names(index) if index.exists() else whole[:1]:
                tensors = _unpickle(folder / shard)
                self._unpickled |= tensors
                self._files |= dict.fromkeys(tensors, folder / shard)
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self._unpickled.items()}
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

    def fingerprint(self) -> str:
        """Hash one row of each tensor. Sharding, or a wider type, does not change the result."""
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            digest.update(name.encode() + self.read(name, rows=1).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def digest(self) -> str:
        """Hash every weight, as `fingerprint` hashes some. A large model's result is cached."""
        files = [(file.resolve(), file.stat()) for file in sorted(set(self._files.values()))]
        stamps = [(file, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for file, each in files]
        cached = cache_folder() / "digests" / hashlib.sha256(ascii(stamps).encode()).hexdigest()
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

    def _add_file(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._files[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise EagleError(f"{path} is missing or damaged: {error}") from None


def _shard_names(index: Path) -> list[str]:
    fields = read_json(index)
    shards = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(shards, dict):
        raise EagleError(f"{index} has no weight_map")
    return sorted(set(map(str, shards.values())))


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
