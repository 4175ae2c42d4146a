"""Decode the JSON values of a file one at a time, without holding the whole file in memory.

Python's `json` does all the parsing. `JsonScanner` keeps a buffer of the file's text, and asks
`json` for the value at the buffer's front. If the buffer ends in the middle of that value, the
scanner reads more and asks again. The same loop serves JSON Lines, indented objects that follow one
another, and the items of one huge array.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from eagle.errors import EagleError, require
from eagle.utils.files import UNDECODABLE

MAX_NESTING = 64
TOO_DEEP = f"nested deeper than {MAX_NESTING} levels"

# A byte-order mark is skipped like a space, because joining files can leave one in the middle.
_NOT_A_SPACE = re.compile(r"[^\s\ufeff]")
_NEWLINE_BEFORE_A_RECORD = re.compile(r"\n\ufeff?\{")
_LEFT_BY_A_CRASH = " \t\n\0" + UNDECODABLE  # A crash may leave NULs, or half a character.

_JSON_WORDS = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
# A number at the end of the buffer may be unfinished. This matches what follows its last digit:
# `e-` in `1e-`, `.` in `1.`, and the empty string in `1`.
_UNFINISHED_NUMBER = re.compile(r"(?<=\d)(\.|[eE][+-]?)?\Z")
_UNFINISHED_ESCAPE = re.compile(r"\\?u[0-9a-fA-F]{0,4}\Z")


class TornRecord(ValueError):
    """The file ends in the middle of its last record, as it does when its writer was killed."""


class JsonScanner:
    """A cursor over the JSON text of an open file. `line` is the line that the cursor is on."""

    def __init__(self, file: TextIO, path: Path, *, block_size: int, max_value_size: int) -> None:
        """Each read from `file` asks for at least `block_size` characters.

        A value that is longer than `max_value_size` characters raises an error.
        """
        self.line = 1
        self._file = file
        self._path = path
        self._block_size = block_size
        self._max_value_size = max_value_size
        self._decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
        self._buffer = ""
        self._cursor = 0

    def next_character(self) -> str:
        """Skip any spaces, and return the character at the cursor, or "" at the end of the file."""
        self._skip_spaces()
        return self._buffer[self._cursor : self._cursor + 1]

    def read_value(self) -> Any:
        """Return the value at the cursor, and move past it.

        Broken JSON is returned as a ValueError, not raised. The cursor then moves to the next line
        that starts with a brace, so that one bad record does not hide the others.

        If the file's last record was cut short, as by a crash, the error is a `TornRecord`.
        """
        try:
            return self._decode()
        except EagleError:
            raise
        except (ValueError, RecursionError) as error:
            cause = self._describe(error, value_line=self.line)

        skipped_text = self._skip_to_next_record()
        is_last = self._cursor == len(self._buffer)
        if is_last and self._is_cut_short(skipped_text):
            return TornRecord(cause)
        return ValueError(cause)

    def read_array_items(self) -> Iterator[Any]:
        """Yield the items of the array at the cursor, and move past it.

        Broken JSON raises an error here, because nothing marks where an array's next item starts.
        """
        array_line = self.line
        try:
            self._move_to(self._cursor + 1)  # The cursor was on the opening bracket.
            has_an_item = self.next_character() != "]"
            while has_an_item:
                yield self._decode()
                has_an_item = self._skip_comma()
            self._move_to(self._cursor + 1)  # The cursor was on the closing bracket.
        except EagleError:
            raise
        except (ValueError, RecursionError) as error:
            cause = self._describe(error, value_line=array_line)
            raise EagleError(f"{self._path}, line {array_line}: {cause}") from None

    def _skip_spaces(self) -> None:
        """Move to the next character that is not a space, or to the end of the file."""
        while True:
            match = _NOT_A_SPACE.search(self._buffer, self._cursor)
            if match:
                self._move_to(match.start())
                return

            self._move_to(len(self._buffer))
            if not self._read_more():
                return

    def _skip_comma(self) -> bool:
        """Move from the end of an array's item to the next item. Return False if there is none."""
        separator = self.next_character()
        if separator == "]":
            return False
        if separator != ",":
            raise json.JSONDecodeError("Expecting ',' delimiter", self._buffer, self._cursor)

        self._move_to(self._cursor + 1)
        self._skip_spaces()
        return True

    def _decode(self) -> Any:
        """Decode the value at the cursor, and move past it. On an error, the cursor stays."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._cursor)
            except json.JSONDecodeError as error:
                if _is_caused_by_the_end(error) and self._read_more():
                    continue
                raise

            # A number at the buffer's end decodes without an error, but may have more digits.
            if _UNFINISHED_NUMBER.match(self._buffer, end) and self._read_more():
                continue

            self._require_within_limit(end - self._cursor)
            self._move_to(end)
            return value

    def _skip_to_next_record(self) -> str:
        """Move to the next line that starts with `{`, or to the end. Return the skipped text."""
        match = _NEWLINE_BEFORE_A_RECORD.search(self._buffer, self._cursor)
        while not match and self._read_more():
            match = _NEWLINE_BEFORE_A_RECORD.search(self._buffer, self._cursor)

        end = match.start() + 1 if match else len(self._buffer)
        skipped_text = self._buffer[self._cursor : end]
        self._move_to(end)
        return skipped_text

    def _is_cut_short(self, last_text: str) -> bool:
        """Say whether `last_text`, the undecodable end of the file, was left by a crash.

        A crash during a write leaves the start of a valid object, or nothing but NUL characters,
        white space and bytes that do not decode.
        """
        written_text = last_text.rstrip(_LEFT_BY_A_CRASH)
        if not written_text:
            return True
        if not written_text.startswith("{"):
            return False

        try:
            self._decoder.decode(written_text)
        except (ValueError, RecursionError) as error:
            return isinstance(error, json.JSONDecodeError) and _is_caused_by_the_end(error)
        return False

    def _describe(self, error: Exception, value_line: int) -> str:
        """Say why the value that starts on `value_line` did not decode."""
        if isinstance(error, RecursionError):
            return TOO_DEEP
        if not isinstance(error, json.JSONDecodeError):
            return f"not valid JSON ({error})"

        error_line = self.line + self._buffer.count("\n", self._cursor, error.pos)
        if error_line == value_line:
            return f"not valid JSON ({error.msg})"
        return f"not valid JSON ({error.msg} at line {error_line})"

    def _read_more(self) -> bool:
        """Extend the buffer, and drop the text before the cursor. Return False at the end."""
        pending_size = len(self._buffer) - self._cursor
        self._require_within_limit(pending_size)

        # A long value is decoded from its start again after each read. So each read at least
        # doubles the pending text, which keeps the total work linear in the value's length.
        text = self._file.read(max(self._block_size, pending_size))
        if not text:
            return False
        self._buffer = self._buffer[self._cursor :] + text
        self._cursor = 0
        return True

    def _move_to(self, index: int) -> None:
        self.line += self._buffer.count("\n", self._cursor, index)
        self._cursor = index

    def _require_within_limit(self, value_size: int) -> None:
        require(
            value_size <= self._max_value_size,
            f"{self._path}, line {self.line}: a record is over the limit of "
            f"{self._max_value_size // 1024**2} MiB",
        )


def _is_caused_by_the_end(error: json.JSONDecodeError) -> bool:
    """Say whether the text that failed to decode has no mistake, and merely ends too early."""
    text = error.doc
    if error.pos == len(text) or error.msg.startswith("Unterminated string"):
        return True
    if error.msg.startswith("Invalid \\u"):
        return bool(_UNFINISHED_ESCAPE.match(text, error.pos))
    if error.msg.startswith("Expecting value"):
        remainder = text[error.pos :]
        return any(word.startswith(remainder) for word in _JSON_WORDS)
    return bool(_UNFINISHED_NUMBER.match(text, error.pos))


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any] | ValueError:
    """Return `pairs` as a dict, or return a ValueError if one key has two different values.

    The error is returned and not raised, so that the decoder goes on to the end of the record.
    """
    fields: dict[str, Any] = {}
    for key, value in pairs:
        first_value = fields.setdefault(key, value)
        if first_value is not value and first_value != value:
            return ValueError(f"the key {key!r} appears twice, with different values")
    return fields
