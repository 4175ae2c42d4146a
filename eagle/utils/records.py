"""Read JSON and JSON Lines one record at a time, and name the place of every mistake."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from eagle.errors import EagleError, require
from eagle.utils.files import UNDECODABLE, is_unicode, open_text

if TYPE_CHECKING:  # The GPU check reads plain JSON on machines that lack pydantic.
    from pydantic import TypeAdapter

T = TypeVar("T")

MAX_NESTING = 64
MAX_RECORD = 256 * 1024**2  # In characters.
MAX_WHOLE_ARRAY = 4 * 1024**3  # The limit for an array that ijson cannot stream.
_BLOCK = 64 * 1024  # The characters that ijson reads at once.
_LARGE_ARRAY = 16 * 1024**2  # An array in a file of more bytes than this is streamed by ijson.
_CONTENT = re.compile(r"[^\s\ufeff]")  # Files that were concatenated keep their byte-order marks.
_RECORD_START = re.compile(r"^\ufeff?\{", re.MULTILINE)
_AFTER_A_CRASH = " \t\n\0" + UNDECODABLE  # A crash may leave zeros, or half a character.
_TOO_DEEP = f"nested deeper than {MAX_NESTING} levels"
_NUMBERS = {int, float, type(None)}


class _TornError(ValueError):
    """The file ends in the middle of its last record."""


def read_json(path: Path) -> Any:
    values = [_checked(where, _screened(value)) for where, value in _values(path, MAX_RECORD)]
    require(len(values) == 1, f"{path} must hold one JSON value, but holds {len(values)}")
    return values[0]


def from_text(text: str) -> Any:
    """Decode JSON that a record holds as a text, within the limits of a record.

    A text that is not JSON raises `json.JSONDecodeError`.
    """
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if fault := _fault(value, 0):
        raise fault
    return value


def stream_records(
    path: Path, kind: type[T], on_torn: Callable[[str], object] | None = None
) -> Iterator[tuple[str, T]]:
    """Read JSON Lines or a JSON array as records of one type, and yield each with its place."""
    return as_records(stream_json(path), kind, on_torn)


def as_records(
    rows: Iterable[tuple[str, Any]], kind: type[T], on_torn: Callable[[str], object] | None = None
) -> Iterator[tuple[str, T]]:
    """Validate rows that come with their places.

    A bad record is an error. So is a half-written last line, unless `on_torn` takes the report.
    """
    from pydantic import TypeAdapter

    adapter = TypeAdapter(kind)
    for where, value in rows:
        if on_torn and isinstance(value, _TornError):
            on_torn(f"{where} is half written, and was left out")
        else:
            yield where, validate(adapter, _checked(where, value), where)


def stream_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place. A bad record comes as a ValueError, and reading goes on."""
    with open_text(path, mark_errors=True) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    done = 0
    if is_array and (path.stat().st_size > _LARGE_ARRAY or path.suffix.lower() == ".gz"):
        import ijson

        try:
            for done, item in enumerate(_large_array(path), 1):
                yield f"{path}, item {done}", _screened(item)
            return
        except ijson.JSONError:
            pass  # json reads the rest. It accepts NaN and huge integers, and names a bad line.
    yield from islice(_records(path, is_array), done, None)


def validate(adapter: "TypeAdapter[T]", value: object, where: str) -> T:
    from pydantic import ValidationError

    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise EagleError(": ".join(filter(None, [where, field, cause]))) from None


def changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the stored options that differ now. Options added by a later release are ignored."""

    def differs(old: Any, new: Any) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return bool(changed_keys(old, new))
        return json.dumps(old) != json.dumps(new) and old != new  # A tuple is stored as a list.

    return [key for key, value in stored.items() if differs(value, current.get(key))]


def _records(path: Path, is_array: bool) -> Iterator[tuple[str, Any]]:
    items = 0
    for where, value in _values(path, MAX_WHOLE_ARRAY if is_array else MAX_RECORD):
        # After broken syntax in an array, nothing marks where the next item starts.
        if isinstance(_checked(where, value) if is_array else value, list):
            for item in value:
                items += 1
                yield f"{path}, item {items}", _screened(item)
        else:
            yield where, _screened(value)


def _values(path: Path, limit: int) -> Iterator[tuple[str, Any]]:
    """Yield the file's top-level values. After a bad one, go on at the next record's line."""
    decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode
    for first_line, text, is_last in _paragraphs(path, limit):
        end = 0
        while content := _CONTENT.search(text, end):
            start = content.start()
            line = first_line + text.count("\n", 0, start)
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                following = _RECORD_START.search(text, start + 1)
                end = following.start() if following else len(text)
                is_torn = is_last and not following and _is_torn(text[start:])
                value = (_TornError if is_torn else ValueError)(_cause(error, first_line, line))
            yield f"{path}, line {line}", value


def _paragraphs(path: Path, limit: int) -> Iterator[tuple[int, str, bool]]:
    """Cut the file before each line that starts a record, so that no record is cut in two.

    Each piece comes with the number of its first line, and says whether it is the last one.
    """
    first_line, size, previous = 1, 0, ""
    lines: list[str] = []
    with open_text(path, mark_errors=True) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 2), ""), 1):
            if _RECORD_START.match(line) and not previous.endswith(("[", ",", ":")):
                yield first_line, "".join(lines), False
                first_line, lines, size = number, [], 0
            lines.append(line)
            size, previous = size + len(line), line.rstrip() or previous
            require(size <= limit + 1, f"{path}, line {first_line}: {_too_large(limit)}")
    yield first_line, "".join(lines), True


def _cause(error: Exception, first_line: int, line: int) -> str:
    """Describe why the record on `line` did not decode, in a text that starts at `first_line`."""
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    at = first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
    return f"not valid JSON ({getattr(error, 'msg', error)}{f' at line {at}' * (at != line)})"


def _too_large(limit: int) -> str:
    return f"a record is over the limit of {limit // 1024**2} MiB"


def _large_array(path: Path) -> Iterator[Any]:
    import ijson

    unused = 0  # The characters that were read since the last item.

    def read(size: int) -> bytes:
        nonlocal unused
        unused += len(text := file.read(size))
        require(unused <= MAX_RECORD + 2 * _BLOCK, f"{path}: {_too_large(MAX_RECORD)}")
        return text.encode(errors="surrogatepass")

    def events() -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in ijson.basic_parse(SimpleNamespace(read=read), _BLOCK, use_float=True):
            depth += event[0].startswith("start_") - event[0].startswith("end_")
            if depth > MAX_NESTING + 1:
                raise ijson.JSONError(_TOO_DEEP)
            yield event

    with open_text(path, mark_errors=True) as file:
        try:
            for item in ijson.items(ijson.parse(events()), "item"):
                unused = 0
                yield item
        except UnicodeError as error:
            raise ijson.JSONError(error) from None


def _is_torn(rest: str) -> bool:
    """Say whether `rest` is a record's start with no mistake in it, or only a crash's zeros."""
    from pydantic_core import from_json

    if not rest.strip(_AFTER_A_CRASH):
        return True
    try:
        from_json(rest.rstrip(_AFTER_A_CRASH).encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF") and rest[0] == "{"
    return False


def _checked(where: str, value: Any) -> Any:
    if isinstance(value, ValueError):
        raise EagleError(f"{where}: {value}")
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any] | ValueError:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            return ValueError(f"the key {key!r} appears twice, with different values")
    return fields


def _screened(value: Any) -> Any:
    """Return `value`, or the first fault in it as a ValueError."""
    return _fault(value, 0) or value


def _fault(value: object, depth: int) -> ValueError | None:
    if isinstance(value, str) and not is_unicode(value):
        return ValueError("a string is not valid Unicode; save the file as UTF-8")
    if not isinstance(value, dict | list):
        return value if isinstance(value, ValueError) else None
    if depth == MAX_NESTING:
        return ValueError(_TOO_DEEP)
    children = value.values() if isinstance(value, dict) else value
    kinds = set(map(type, children))  # Most of an answer file is long lists of one type.
    if kinds == {str}:
        return _fault("".join(children), depth)
    for child in () if kinds <= _NUMBERS else children:
        if type(child) not in _NUMBERS and (fault := _fault(child, depth + 1)):
            return fault
    return None


def read_config(path: Path) -> dict[str, Any]:
    """Read a file such as config.json, which must hold one JSON object."""
    fields = read_json(path)
    require(isinstance(fields, dict), f"{path} must hold a JSON object")
    return dict(fields)
