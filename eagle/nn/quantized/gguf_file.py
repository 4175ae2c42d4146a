"""Read a GGUF file, which is how llama.cpp stores a model: its settings, and its tensors."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.errors import EagleError, first_line, import_extra, require
from eagle.nn.checkpoint import Checkpoint, Stamp
from eagle.nn.quantized.ggml import BLOCK_READERS, read_blocks
from eagle.nn.quantized.tensor import QuantizedTensor
from eagle.utils.remembering import remembered

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PART_OF_A_SPLIT_FILE = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


class _Entry(NamedTuple):
    """What the header says about one tensor."""

    shape: list[int]
    type_name: str  # This is ggml's name, such as "Q4_K".
    start: int  # The tensor begins at this byte of the file.
    size: int  # It takes this many bytes.


class GgufFile(Checkpoint):
    """One file's tensors, under llama.cpp's names. `read` gives their bytes, for hashing."""

    def __init__(self, path: Path) -> None:
        require(
            not _PART_OF_A_SPLIT_FILE.search(path.name),
            f"{path} is a part of a split GGUF file; join the parts with llama-gguf-split --merge",
        )
        self._gguf = import_extra("gguf", "quantized")
        self.path = self.folder = path
        self._stamps = {path: Stamp.of(path)}
        status = path.stat()
        self.version = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        """A key that changes whenever the file does."""

        # The header holds the whole vocabulary, so the library takes seconds to parse it.
        metadata, entries = remembered("gguf-headers", self.version, self._read_header)
        self.metadata: dict[str, Any] = metadata
        """The header's numbers and strings, without its lists."""
        self.architecture = str(metadata.get("general.architecture"))
        """llama.cpp's name for the model's family, such as "qwen3moe"."""
        self._entries = {name: _Entry(*fields) for name, fields in entries.items()}
        self.shapes = {name: tuple(entry.shape) for name, entry in self._entries.items()}
        self._files = dict.fromkeys(entries, path)

    def setting(self, key: str) -> Any:
        """Return one of the model's settings, such as "rope.scaling.type", or None."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def split(self, name: str, first_name: str, second_name: str, second_rows: int) -> None:
        """Treat a matrix as two from now on, of which the second has its last `second_rows`."""
        rows, *row_shape = self.shapes[name]
        require(0 < second_rows < rows, f"{name} in {self.path} does not fit the file's settings")
        whole = self._entries.pop(name)
        del self.shapes[name], self._files[name]

        start = whole.start
        for part, part_rows in ((first_name, rows - second_rows), (second_name, second_rows)):
            size = whole.size // rows * part_rows
            self._entries[part] = _Entry([part_rows, *row_shape], whole.type_name, start, size)
            self.shapes[part] = (part_rows, *row_shape)
            self._files[part] = self.path
            start += size

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """Read a tensor, or its first `rows`. If it is quantized, each row holds bytes."""
        self._require_unchanged(self.path)
        entry = self._entries[name]
        length = entry.shape[0]
        wanted = length if rows is None else min(rows, length)
        data = np.fromfile(self.path, np.uint8, entry.size * wanted // length, offset=entry.start)
        leading_axes = (wanted, *entry.shape[1:])[:-1]
        dtype = _FLOAT_TYPES.get(entry.type_name, torch.uint8)
        return torch.from_numpy(data).view(dtype).view(*leading_axes, -1)

    def read_quantized(self, name: str) -> Tensor:
        """Read a tensor's values. The library dequantizes a type that has no reader here."""
        stored = self.read(name)
        if not self.is_quantized(name):
            return stored

        type_name = self._entries[name].type_name
        ggml_type = self._gguf.GGMLQuantizationType[type_name]
        if type_name in BLOCK_READERS and stored.dim() > 1:
            _, block_bytes = self._gguf.GGML_QUANT_SIZES[ggml_type]
            matrix = read_blocks(type_name, stored.unflatten(-1, (-1, block_bytes)))
            require(matrix.is_finite(), f"{name} in {self.path} holds values that are not finite")
            return QuantizedTensor(matrix)
        try:
            return torch.from_numpy(self._gguf.dequantize(stored.numpy(), ggml_type))
        except NotImplementedError:
            message = f"{name} in {self.path} has the type {type_name}, which cannot be read"
            raise EagleError(message) from None

    def is_floating(self, name: str) -> bool:
        return not self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        return self._entries[name].type_name not in _FLOAT_TYPES

    def _read_header(self) -> tuple[dict[str, Any], dict[str, _Entry]]:
        try:
            reader = self._gguf.GGUFReader(self.path)
            metadata = {
                key: field.contents()
                for key, field in reader.fields.items()
                if self._gguf.GGUFValueType.ARRAY not in field.types
            }
        except (ValueError, LookupError, OverflowError, OSError) as error:
            raise EagleError(
                f"{self.path} is damaged, cut short or not a GGUF file that can be read "
                f"({first_line(error)})"
            ) from None
        require(reader.byte_order == "I", f"{self.path} is for a big-endian machine")

        entries = {}
        for tensor in reader.tensors:
            shape = tensor.shape.tolist()[::-1]  # ggml lists the last axis first.
            require(shape and all(shape), f"{self.path} is damaged: {tensor.name} is empty")
            type_name = tensor.tensor_type.name
            entries[tensor.name] = _Entry(shape, type_name, tensor.data_offset, tensor.n_bytes)
        return metadata, entries
