"""Open a GGUF file as if it were a model's folder.

Its config and its tokenizer really are written to a folder, in this package's cache, because
converting them takes seconds. All the code that reads a target's folder then works unchanged. The
weights are read straight from the file.
"""

import hashlib
from functools import cached_property
from pathlib import Path

import transformers

from eagle.models.files import TargetFiles
from eagle.models.hf.gguf.config import save_config_and_tokenizer
from eagle.models.hf.gguf.tensors import (
    GgufTensors,
    require_known_architecture,
    split_joined_tensors,
)
from eagle.nn.checkpoint import HASH_LENGTH, Checkpoint
from eagle.nn.hub import locate_file
from eagle.nn.quantized.gguf_file import GgufFile
from eagle.utils.files import atomic_folder, cache_folder
from eagle.version import __version__


class GgufFiles(TargetFiles):
    """The model in the file `name`, which is a local path or `owner/repository/file.gguf`."""

    def __init__(self, name: str) -> None:
        self._file = GgufFile(locate_file(name))
        require_known_architecture(self._file)
        split_joined_tensors(self._file)
        super().__init__(str(_converted_folder(self._file)))
        self.name = name
        self.step_downs.subject = name

    @property
    def weights_folder(self) -> Path | None:
        return None

    @property
    def is_read_here(self) -> bool:
        return True

    def shards_on_disk(self) -> list[bool]:
        return [True]

    @cached_property
    def _base_checkpoint(self) -> Checkpoint:
        return self._file

    @cached_property
    def _stored_checkpoint(self) -> Checkpoint:
        return GgufTensors(self._file, self.base_config())


def _converted_folder(file: GgufFile) -> Path:
    """Return the folder with a file's config and tokenizer, and write it if it does not exist."""
    key = (file.version, transformers.__version__, __version__)
    folder = cache_folder() / "gguf" / hashlib.sha256(ascii(key).encode()).hexdigest()[:HASH_LENGTH]
    if not folder.exists():
        try:
            with atomic_folder(folder) as scratch:
                save_config_and_tokenizer(file, scratch)
        except OSError:
            if not folder.exists():  # Otherwise another process has written it meanwhile.
                raise
    return folder
