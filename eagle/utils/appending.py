"""Append records to a JSON Lines file that an earlier run wrote.

The file may have been damaged or changed since. A crash may have torn its last line, which means
that only a part of the line was written. A user may also have saved the file in another encoding or
format.
"""

import codecs
import json
import logging
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from eagle.errors import require
from eagle.utils.files import GZIP_START, file_mode, write_error

_LINE_START = b'{"format_version"'  # Every line that eagle-tree appends starts with these bytes.
_SNIFFED_BYTES = 4096


def append_records(path: Path, records: Iterable[object], *, private: bool = False) -> None:
    """Append one line of JSON for each record. If the write fails, the file is left as it was.

    With `private`, a new file can be read only by its owner.
    """
    path.touch(file_mode(private=private))
    old_size = path.stat().st_size
    try:
        with path.open("ab+") as file:
            lines = [json.dumps(record) + "\n" for record in records]

            # An editor may have dropped the newline that ended the file.
            file.seek(max(old_size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                lines.insert(0, "\n")

            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        os.truncate(path, old_size)
        raise write_error(path, error) from None


def prepare_to_append(path: Path, *, torn: bool) -> None:
    """Check that a file is UTF-8 JSON Lines, and repair its last line if that is torn.

    `torn` says whether the caller found a half-written last line when it read the file.
    """
    if not path.is_file() or path.stat().st_size == 0:
        return
    _require_utf8_json_lines(path)
    if torn:
        _repair_torn_end(path)


def _require_utf8_json_lines(path: Path) -> None:
    with path.open("rb") as file:
        first_bytes = file.read(_SNIFFED_BYTES)

    is_utf8 = json.detect_encoding(first_bytes).startswith("utf-8")
    content = first_bytes.removeprefix(codecs.BOM_UTF8).lstrip()
    is_array_or_gzip = content.startswith((b"[", GZIP_START))
    require(
        is_utf8 and not is_array_or_gzip,
        f"{path} cannot be appended to in its present form; save it as UTF-8 JSON Lines",
    )


def _repair_torn_end(path: Path) -> None:
    """Cut the file after its last complete record."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        last_line_start = contents.rfind(b"\n{") + 1
        last_line = contents[last_line_start:].rstrip(b"\0\r\n")

    if _is_valid_json(last_line):
        # The last record is complete, and the crash left only NUL bytes after it.
        os.truncate(path, last_line_start + len(last_line))
        return

    # The torn line may be even shorter than `_LINE_START`, so only their overlap is compared.
    was_written_by_us = _LINE_START.startswith(last_line[: len(_LINE_START)])
    require(was_written_by_us, f"{path} ends in half a line that this program did not write")
    logging.getLogger(__name__).warning("%s ends in half a line, which is dropped", path)
    os.truncate(path, last_line_start)


def _is_valid_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
