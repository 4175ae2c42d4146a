"""Append to one of our JSON Lines files, which may have been cut off or edited."""

import codecs
import json
import logging
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from eagle.errors import require
from eagle.utils.files import GZIP_START, PRIVATE, write_error

_OWN_LINE = b'{"format_version"'


def append_records(path: Path, records: Iterable[object], *, private: bool = False) -> None:
    """If the write fails, the file is left as it was. Only its owner can read a `private` file."""
    path.touch(PRIVATE if private else 0o666)
    size = path.stat().st_size
    try:
        with path.open("ab+") as file:
            file.seek(max(size - 1, 0))
            gap = "" if file.read(1) in (b"", b"\n") else "\n"  # An editor may drop the newline.
            file.write((gap + "".join(json.dumps(record) + "\n" for record in records)).encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        os.truncate(path, size)
        raise write_error(path, error) from None


def prepare_to_append(path: Path, *, torn: bool) -> None:
    """Refuse a file that more lines would damage. With `torn`, drop its half-written last line."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        head = contents[:4096]
        require(
            json.detect_encoding(head).startswith("utf-8")
            and not head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"[", GZIP_START)),
            f"{path} cannot be appended to in its present form; save it as UTF-8 JSON Lines",
        )
        start = contents.rfind(b"\n{") + 1
        last = contents[start:].rstrip(b"\0\r\n") if torn else b""
    if torn and _is_whole(last):  # A crash left only zeros after the last record.
        os.truncate(path, start + len(last))
    elif torn:
        require(
            _OWN_LINE.startswith(last[: len(_OWN_LINE)]),
            f"{path} ends in half a line that this program did not write",
        )
        logging.getLogger(__name__).warning("%s ends in half a line, which is dropped", path)
        os.truncate(path, start)


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
