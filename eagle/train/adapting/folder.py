"""The folder in which --adapt keeps the head that it trains while that head is in use.

The head in use lies at the top of the folder. The subfolder `start` keeps the *start head*, from
which the learning began. The start head is version 0, and each later head gets a new number. The
folder always holds a head that loads, and only its owner can read it.

A folder belongs to one target, so that a mistaken path cannot overwrite what was learnt for
another. But a target that is being trained has new weights at every step. Once a folder has
followed such a target, it therefore accepts any weights that its head fits.
"""

import gc
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from eagle.errors import EagleError, require
from eagle.heads.files import OWN_KEY, HeadFiles
from eagle.heads.kind import HeadKind
from eagle.heads.saving import write_head
from eagle.heads.storage import FORMAT_VERSION, StoredHead
from eagle.models.target import Target
from eagle.utils.files import exclusive, remove_partial_files
from eagle.utils.records import read_config

_STATE_KEY = "adapted"  # The head's config stores the folder's state under this key.
_START_FOLDER = "start"
_OWNER_ONLY = 0o700  # The weights have learnt from users' texts, so others may not read them.


class StartHead(NamedTuple):
    """The head from which a new folder begins."""

    kind: HeadKind
    files: HeadFiles
    origin: dict[str, Any] | None
    """Hashes that identify the trained head that was copied, or None if the weights are random."""


class AdaptFolder:
    """Opens the folder at `path`, and keeps it locked for as long as this object lives.

    If the folder is missing or empty, it is created with the head that `make_start_head` returns.
    `kind_name` is the value of --head, which a plug-in's head needs in order to be opened.
    """

    def __init__(
        self,
        path: Path,
        target: Target,
        kind_name: str | None,
        make_start_head: Callable[[], StartHead],
    ) -> None:
        self.path = path.resolve()
        self._target = target
        self._kind_name = kind_name
        self._lock(path)

        is_empty_folder = path.is_dir() and not any(path.iterdir())
        if is_empty_folder or not path.exists():
            self._create(make_start_head())
        state = self._read_state(path)
        self.path.chmod(_OWNER_ONLY)
        remove_partial_files(self.path)

        self.version: int = state["version"]
        """The version of the head in use."""
        self.origin: dict[str, Any] | None = state["origin"]
        """Hashes that identify the start head, or None if the start head has random weights."""
        self._highest_version: int = state["updates"]
        """The highest version so far. Each update takes the next number, so this counts them.

        It is above `version` after a return to the start head, which is version 0.
        """
        self._target_changes: bool = state.get("target_changes", False)
        """Whether the head has learnt on a target in training."""

    def open_head_in_use(self) -> StoredHead:
        return StoredHead(str(self.path), self._target.shape, kind=self._kind_name)

    def open_start_head(self) -> StoredHead:
        return StoredHead(str(self.path / _START_FOLDER), self._target.shape, kind=self._kind_name)

    def store_new_version(self, kind: HeadKind, files: HeadFiles) -> None:
        """Make `files` the head in use, under a version number that has not been used before."""
        self._store(kind, files, version=self._highest_version + 1)

    def restore_start_head(self, kind: HeadKind, files: HeadFiles) -> None:
        """Make the start head, whose `files` are given, the head in use again."""
        self._store(kind, files, version=0)

    def _store(self, kind: HeadKind, files: HeadFiles, version: int) -> None:
        """Replace the weights and then the config of the head in use.

        If the process is killed between the two writes, the head still loads. Only its version
        number is then out of date.
        """
        # Each update takes the next version number, so the highest one counts the updates. It stays
        # as it is when a return to the start head sets `version` back to 0.
        highest_version = max(version, self._highest_version)
        state: dict[str, Any] = {
            "version": version,
            "updates": highest_version,
            "origin": self.origin,
        }
        if self._target_changes or self._target.is_in_training:
            state["target_changes"] = True
        write_head(self.path, kind, self._with_provenance(kind, files, state))
        self.version = version
        self._highest_version = highest_version

    def _lock(self, path: Path) -> None:
        lock = ExitStack()
        try:
            lock.enter_context(exclusive(path))
        except EagleError:
            # A model that this process no longer uses may hold the lock until it is garbage
            # collected.
            gc.collect()
            lock.enter_context(exclusive(path))
        weakref.finalize(self, lock.close)

    def _create(self, start_head: StartHead) -> None:
        """Build the folder under another name and then rename it, so that it appears whole."""
        state: dict[str, Any] = {"version": 0, "updates": 0, "origin": start_head.origin}
        if self._target.is_in_training:
            state["target_changes"] = True
        files = self._with_provenance(start_head.kind, start_head.files, state)

        scratch = self.path.with_name(f".{self.path.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(_OWNER_ONLY)
        write_head(scratch, start_head.kind, files)
        write_head(scratch / _START_FOLDER, start_head.kind, files)
        scratch.replace(self.path)

    def _read_state(self, path: Path) -> dict[str, Any]:
        """Return the folder's stored state. Raise unless --adapt wrote it for this target."""
        # `__init__` has already put a head into an empty folder. So a folder without a config must
        # hold unrelated files.
        require((path / "config.json").is_file(), f"--adapt {path} is in use; give a new folder")
        provenance = read_config(path / "config.json").get(OWN_KEY)
        if not isinstance(provenance, dict) or not isinstance(provenance.get(_STATE_KEY), dict):
            raise EagleError(
                f"--adapt would overwrite the head in {path}; give it as --ea-model-path, and a "
                "new folder as --adapt"
            )
        is_same_target = provenance.get("target_fingerprint") in self._target.ancestors
        require(
            is_same_target or provenance[_STATE_KEY].get("target_changes"),
            f"--adapt {path} has learnt on another target than {self._target.name}; "
            "give a new folder",
        )
        return provenance[_STATE_KEY]

    def _with_provenance(
        self, kind: HeadKind, files: HeadFiles, state: dict[str, Any]
    ) -> HeadFiles:
        """Return `files` with a config that records the target and the folder's `state`."""
        provenance: dict[str, Any] = {}
        earlier_provenance = files.fields.get(OWN_KEY)
        for key in ("training", "images"):
            if earlier_provenance and key in earlier_provenance:
                provenance[key] = earlier_provenance[key]
        provenance |= {
            "format_version": FORMAT_VERSION,
            "target_fingerprint": self._target.fingerprint,
            "target_layers": self._target.shape.layers,
            "embedding_scale": self._target.shape.embedding_scale,
            _STATE_KEY: state,
        }
        if kind.is_plugin:
            provenance["head"] = f"{kind.cls.__module__}:{kind.cls.__name__}"
        return files._replace(fields=files.fields | {OWN_KEY: provenance})
