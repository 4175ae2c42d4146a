"""Open text files in any Unicode encoding, and write files and folders atomically.

A file or a folder is written inside a hidden scratch folder beside it, and is then renamed into
place. The writer holds a lock in that folder. The system releases the lock if the writer is killed,
so the next writer of the same path knows that it may remove what was left.
"""

import codecs
import gzip
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from pathlib import Path

from safetensors import SafetensorError

from eagle.errors import EagleError, first_line, require

_MAX_TEXT = 16 * 1024**2  # The most characters in a recipe or a template.
UNDECODABLE = "\udcff"  # It is a lone surrogate, which no valid text contains.
PRIVATE = 0o600  # The mode of a file that holds other people's prompts.
GZIP_START = b"\x1f\x8b"
_SURROGATE = re.compile("[\ud800-\udfff]")
_PARTIAL = ".partial"  # The name of every scratch folder ends with this.
_WRITERS_LOCK = ".writer.lock"


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


codecs.register_error("eagle.mark", _mark)


@contextmanager
def open_text(path: Path, *, mark_errors: bool = False) -> Iterator[TextIOWrapper]:
    """Open UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends.

    The file may be compressed with gzip. With `mark_errors`, bad bytes read as UNDECODABLE, so that
    the caller can name their line.
    """
    errors = "eagle.mark" if mark_errors else "strict"
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_START) else raw
            yield TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)
    except (OSError, EOFError, zlib.error) as error:
        raise EagleError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    except UnicodeError:
        raise EagleError(f"{path} is not valid Unicode; save it as UTF-8") from None


def is_unicode(text: str) -> bool:
    """Say whether `text` is free of lone surrogates, which stand for bytes that did not decode."""
    return text.isascii() or not _SURROGATE.search(text)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(_MAX_TEXT + 1)
    require(len(text) <= _MAX_TEXT, f"{path} is over the limit of 16 MiB")
    return text


@contextmanager
def atomic(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _scratch_path(path) as scratch:
            scratch.touch(PRIVATE if private else 0o666)
            mode = scratch.stat().st_mode
            yield scratch
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask is.
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # torch.save raises RuntimeError.
        raise write_error(path, error) from None


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path`, which must be missing or empty."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_path(path) as scratch:
        scratch.mkdir()
        yield scratch
        scratch.replace(path)


@contextmanager
def _scratch_path(path: Path) -> Iterator[Path]:
    """Yield a path of the same name in a new scratch folder, and remove that folder afterwards.

    A whole folder is needed even for one file, because safetensors writes to a hidden file of its
    own beside the one that it is given.
    """
    from filelock import FileLock  # It is slow to import, and readers do not need it.

    prefix = f".{path.name}."
    scratch_name = re.compile(rf"{re.escape(prefix)}\w+{re.escape(_PARTIAL)}")
    for name in filter(scratch_name.fullmatch, os.listdir(path.parent)):
        _remove_if_abandoned(path.parent / name)
    folder = Path(tempfile.mkdtemp(_PARTIAL, prefix, path.parent))
    try:
        with FileLock(folder / _WRITERS_LOCK):
            yield folder / path.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers have left anywhere under `folder`."""
    for scratch in list(folder.rglob(f".*{_PARTIAL}")):
        _remove_if_abandoned(scratch)


def _remove_if_abandoned(scratch: Path) -> None:
    from filelock import FileLock

    # A held lock raises Timeout, which is an OSError. So does a folder that another user owns,
    # or one whose writer has just finished. Each of those is left alone.
    with suppress(OSError):
        if scratch.is_file():
            scratch.unlink()
            return
        # A writer takes its lock before it writes anything, so an empty folder may be a live one.
        if any(entry.name != _WRITERS_LOCK for entry in scratch.iterdir()):
            with FileLock(scratch / _WRITERS_LOCK, blocking=False):
                shutil.rmtree(scratch)


def write_error(path: Path, error: Exception) -> OSError:
    """A failed write does not name its file, and torch does not name the cause either."""
    cause = getattr(error, "strerror", None) or f"{first_line(error)}; the disk may be full"
    return OSError(f"cannot write {path}: {cause}")


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep a second run from writing to `path`. The lock ends with the process that holds it."""
    from filelock import FileLock, Timeout  # It is slow to import, and readers do not need it.

    path.parent.mkdir(parents=True, exist_ok=True)
    real = path.resolve()  # A symbolic link must take the lock of the file that it points to.
    lock = FileLock(real.with_name(f".{real.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise EagleError(f"another run is writing {path}; wait for it to end") from None
    try:
        yield
    finally:
        lock.release()


def cache_folder() -> Path:
    if chosen := os.environ.get("EAGLE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eagle-tree"
