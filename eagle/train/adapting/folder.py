"""The folder of --adapt. It always holds a head that loads, and only its owner can read it."""

import gc
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, require
from eagle.heads.base import OWN_KEY, HeadFiles
from eagle.heads.kind import HeadKind
from eagle.heads.storage import FORMAT_VERSION, StoredHead, write_head
from eagle.models.target import Target
from eagle.utils.files import exclusive, remove_partial_files
from eagle.utils.records import read_config

_STATE = "adapted"  # The key of the config that holds the version.
Start = tuple[HeadKind, HeadFiles, dict[str, Any] | None]  # The last is None for a new head.


class Folder:
    """Its subfolder `start` holds the head that it began from."""

    def __init__(
        self, path: Path, target: Target, kind: str | None, start: Callable[[], Start]
    ) -> None:
        self.path, self._target, self._kind = path.resolve(), target, kind
        self._lock(path)
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            self._create(*start())
        require((path / "config.json").is_file(), f"--adapt {path} is in use; give a new folder")
        own = read_config(path / "config.json").get(OWN_KEY)
        own = own if isinstance(own, dict) else {}
        require(
            isinstance(own.get(_STATE), dict),
            f"--adapt would overwrite the head in {path}; give it as --ea-model-path, and a new "
            "folder as --adapt",
        )
        require(
            own.get("target_fingerprint") == target.fingerprint,
            f"--adapt {path} has learnt on another target than {target.name}; give a new folder",
        )
        self.path.chmod(0o700)
        remove_partial_files(self.path)
        state = own[_STATE]
        self.version, self._updates, self.origin = (
            state["version"],
            state["updates"],
            state["origin"],
        )

    def open(self, part: str = "") -> StoredHead:
        return StoredHead(str(self.path / part), self._target.shape, kind=self._kind)

    def replace(self, kind: HeadKind, files: HeadFiles, *, is_start: bool = False) -> None:
        """The start is version 0. A kill between the two files leaves only the number behind."""
        updates = self._updates + (not is_start)
        version = 0 if is_start else updates
        write_head(self.path, kind, self._labelled(kind, files, version, updates, self.origin))
        self.version, self._updates = version, updates

    def _lock(self, path: Path) -> None:
        held = ExitStack()
        try:
            held.enter_context(exclusive(path))
        except EagleError:  # A model of this process may be waiting to be collected.
            gc.collect()
            held.enter_context(exclusive(path))
        weakref.finalize(self, held.close)

    def _create(self, kind: HeadKind, files: HeadFiles, origin: dict[str, Any] | None) -> None:
        scratch = self.path.with_name(f".{self.path.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(0o700)
        for folder in (scratch, scratch / "start"):
            write_head(folder, kind, self._labelled(kind, files, 0, 0, origin))
        scratch.replace(self.path)

    def _labelled(
        self, kind: HeadKind, files: HeadFiles, version: int, updates: int, origin: object
    ) -> HeadFiles:
        shape = self._target.shape
        before = files.fields.get(OWN_KEY) or {}
        own = {
            **({"training": before["training"]} if "training" in before else {}),
            "format_version": FORMAT_VERSION,
            "target_fingerprint": self._target.fingerprint,
            "target_layers": shape.layers,
            "embedding_scale": shape.embedding_scale,
            _STATE: {"version": version, "updates": updates, "origin": origin},
        }
        own |= {"head": f"{kind.cls.__module__}:{kind.cls.__name__}"} if kind.is_plugin else {}
        return files._replace(fields=files.fields | {OWN_KEY: own})
