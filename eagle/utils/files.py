"""Open text files in any Unicode encoding, and write files and folders atomically.

A file or a folder is written inside a hidden scratch folder beside it, and is then renamed into
place. The writer holds a lock in the scratch folder, and the operating system releases that lock if
the writer is killed. So the next writer of the same path can recognize an abandoned scratch folder,
and remove it.

The package `filelock` is slow to import and is not needed for reading, so it is imported inside the
functions that take a lock.
"""

import codecs
import gzip
import json
import logging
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

# With `open_text(mark_errors=True)`, bytes that do not decode are read as this character. It is a
# lone surrogate, which no valid text contains.
UNDECODABLE = "\udcff"
# Only the owner can read a file with this mode. It is for files that hold users' prompts.
PRIVATE = 0o600
GZIP_START = b"\x1f\x8b"

# `read_text` has this limit. It reads small files, such as recipes and templates.
_MAX_TEXT_CHARACTERS = 16 * 1024**2
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCRATCH_SUFFIX = ".partial"
_WRITERS_LOCK = ".writer.lock"


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Tell a codec to put `UNDECODABLE` in place of bad bytes, and to go on after them."""
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


codecs.register_error("eagle.mark", _mark_undecodable)


@contextmanager
def open_text(path: Path, *, mark_errors: bool = False) -> Iterator[TextIOWrapper]:
    """Open UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends.

    The file may be compressed with gzip. Bytes that do not decode are an error. With `mark_errors`
    they are read as `UNDECODABLE` instead, so that the caller can report which line they are on.
    """
    errors = "eagle.mark" if mark_errors else "strict"
    try:
        with path.open("rb") as raw:
            is_compressed = raw.peek(2).startswith(GZIP_START)
            file = gzip.GzipFile(fileobj=raw) if is_compressed else raw
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield TextIOWrapper(file, encoding, errors)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise EagleError(f"cannot read {path}: {cause}") from None
    except UnicodeError:
        raise EagleError(f"{path} is not valid Unicode; save it as UTF-8") from None


def is_unicode(text: str) -> bool:
    """Say whether `text` is free of lone surrogates, which stand for bytes that did not decode."""
    return text.isascii() or not _SURROGATE.search(text)


def read_text(path: Path) -> str:
    """Read a small text file, in any form that `open_text` accepts."""
    with open_text(path) as file:
        text = file.read(_MAX_TEXT_CHARACTERS + 1)
    require(len(text) <= _MAX_TEXT_CHARACTERS, f"{path} is over the limit of 16 MiB")
    return text


def file_mode(*, private: bool) -> int:
    """Return the mode with which to create a file. The umask still applies to it."""
    return PRIVATE if private else 0o666


@contextmanager
def atomic(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written.

    If the body of the `with` fails, `path` is left as it was. With `private`, only the file's owner
    can read it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _scratch_path(path) as scratch:
            scratch.touch(file_mode(private=private))
            intended_mode = scratch.stat().st_mode

            yield scratch

            # safetensors makes its files private, whatever the umask is, so the mode is restored.
            scratch.chmod(intended_mode)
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
    """Create a scratch folder beside `path`, and yield a path in it that has `path`'s name.

    The folder is removed afterwards. A whole folder is needed even for one file, because
    safetensors first writes to a hidden temporary file beside the path that it is given.
    """
    from filelock import FileLock

    prefix = f".{path.name}."
    scratch_name = re.compile(rf"{re.escape(prefix)}\w+{re.escape(_SCRATCH_SUFFIX)}")
    for name in os.listdir(path.parent):
        if scratch_name.fullmatch(name):
            _remove_if_abandoned(path.parent / name)

    folder = Path(tempfile.mkdtemp(suffix=_SCRATCH_SUFFIX, prefix=prefix, dir=path.parent))
    try:
        with FileLock(folder / _WRITERS_LOCK):
            yield folder / path.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partial_files(folder: Path) -> None:
    """Remove the scratch files and folders that killed writers have left under `folder`."""
    for scratch in list(folder.rglob(f".*{_SCRATCH_SUFFIX}")):
        _remove_if_abandoned(scratch)


def _remove_if_abandoned(scratch: Path) -> None:
    """Remove a scratch file or folder, unless a live writer is still using it."""
    from filelock import FileLock

    # Three cases raise an OSError, and in each the folder must be left alone: a writer holds the
    # lock, another user owns the folder, or its writer has just finished and removed it.
    with suppress(OSError):
        # This release's writers always use a folder, so a bare file was left by an earlier release.
        if scratch.is_file():
            scratch.unlink()
            return

        # A writer makes its folder first and takes the lock next. So an empty folder may belong to
        # a live writer even though nobody holds its lock.
        has_contents = any(entry.name != _WRITERS_LOCK for entry in scratch.iterdir())
        if has_contents:
            with FileLock(scratch / _WRITERS_LOCK, blocking=False):
                shutil.rmtree(scratch)


def write_error(path: Path, error: Exception) -> OSError:
    """Return an error for a failed write that names the file and the cause.

    Python's own error does not name the file, and torch's does not name the cause either.
    """
    cause = getattr(error, "strerror", None)
    if not cause:
        cause = f"{first_line(error)}; the disk may be full"
    return OSError(f"cannot write {path}: {cause}")


@contextmanager
def exclusive(path: Path, wait_for: str | None = None) -> Iterator[None]:
    """Keep a second run from writing to `path`. The lock ends with the process that holds it.

    A lock that is taken is an error, unless `wait_for` is given. It says in words what the other
    run is working on, and this run then waits for its turn.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    real_path = path.resolve()  # A symbolic link must take the lock of the file that it points to.
    lock = FileLock(real_path.with_name(f".{real_path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        if wait_for is None:
            raise EagleError(f"another run is writing {path}; wait for it to end") from None
        logging.getLogger(__name__).info("waiting for another process to finish %s", wait_for)
        lock.acquire(blocking=True)

    try:
        yield
    finally:
        lock.release()


def cache_folder() -> Path:
    """Return the folder for eagle-tree's caches: $EAGLE_CACHE, or else one in the user's cache."""
    if chosen_folder := os.environ.get("EAGLE_CACHE"):
        return Path(chosen_folder).expanduser()
    if user_cache := os.environ.get("XDG_CACHE_HOME"):
        return Path(user_cache) / "eagle-tree"
    return Path.home() / ".cache" / "eagle-tree"
