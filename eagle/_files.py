"""The one reader of users' text files, and writes that never leave half a file."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from eagle._errors import EagleError, require

T = TypeVar("T")

MAX_BYTES = 2 * 1024**3
MAX_NESTING = 64
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends."""
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 2 GiB; split it")
        raw = path.read_bytes()
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise EagleError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise EagleError(f"{path} is not Unicode at byte {error.start}; save it as UTF-8") from None


def read_json(path: Path) -> Any:
    values = list(_json_values(path))
    require(len(values) == 1, f"{path} must hold one JSON value, but holds {len(values)}")
    return values[0][1]


def read_records(path: Path, kind: type[T]) -> list[T]:
    """Read JSON Lines or a JSON array as records of one type."""
    adapter = TypeAdapter(kind)
    records = []
    for where, value in _json_values(path):
        if isinstance(value, list):
            records += [
                validate(adapter, item, f"{path}, item {n}") for n, item in enumerate(value, 1)
            ]
        else:
            records.append(validate(adapter, value, where))
    return records


def validate(adapter: TypeAdapter[T], value: object, where: str) -> T:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise EagleError(": ".join(filter(None, [where, field, cause]))) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep a second run from writing to `path`. The lock ends with the process that holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise EagleError(f"another run is writing {path}; wait for it to end") from None
    try:
        yield
    finally:
        lock.release()


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each top-level value with its place, for messages."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            _check_contents(value)
        except json.JSONDecodeError as error:
            raise EagleError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except RecursionError:
            raise EagleError(f"{where}: nested deeper than {MAX_NESTING} levels") from None
        except ValueError as error:
            raise EagleError(f"{where}: {error}") from None
        yield where, value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"the key {key!r} stands twice, with different values")
    return fields


def _check_contents(value: object, depth: int = 0) -> None:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError("a string holds half of a surrogate pair, which is not text")
    if isinstance(value, dict | list):
        if depth == MAX_NESTING:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_contents(child, depth + 1)
