"""Read JSON and JSON Lines one record at a time, and name the place of every mistake.

A record's place is a string for error messages, like "data.jsonl, line 3" or "data.json, item 3".
A record that cannot be read is yielded as a ValueError in place of its value. Each caller can
then choose whether to skip it or to stop.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from eagle.errors import EagleError, require
from eagle.utils.files import is_unicode, open_text
from eagle.utils.json_scanner import MAX_NESTING, TOO_DEEP, JsonScanner, TornRecord

T = TypeVar("T")

MAX_RECORD = 256 * 1024**2  # One record may have this many characters.
_BLOCK = 1024**2  # This many characters are read from a file at once.
# A fault in a decoded value is invalid Unicode, too deep a nesting, or a duplicate key. Numbers and
# nulls can have none of these, so `_find_fault` skips them.
_TYPES_WITHOUT_FAULTS = {int, float, type(None)}


def read_json(path: Path) -> Any:
    """Read a file that holds exactly one JSON value."""
    values = []
    with _scan(path) as scanner:
        while scanner.next_character():
            where = f"{path}, line {scanner.line}"
            value = _value_or_fault(scanner.read_value())
            _raise_if_fault(value, where)
            values.append(value)

    require(len(values) == 1, f"{path} must hold one JSON value, but holds {len(values)}")
    return values[0]


def read_config(path: Path) -> dict[str, Any]:
    """Read a file such as config.json, which must hold one JSON object."""
    fields = read_json(path)
    require(isinstance(fields, dict), f"{path} must hold a JSON object")
    return dict(fields)


def from_text(text: str) -> Any:
    """Decode JSON that is stored inside a string, such as a tool call's arguments.

    A text that is not JSON raises `json.JSONDecodeError`. JSON that is nested too deeply, or is not
    valid Unicode, raises a plain ValueError.
    """
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None

    if fault := _find_fault(value, depth=0):
        raise fault
    return value


def stream_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each record, in JSON Lines or in a JSON array.

    A bad record is yielded as a ValueError, and reading goes on. But if the file starts with an
    array, a syntax error is raised, because the next item cannot be found after it.
    """
    item_number = 0
    with _scan(path) as scanner:
        is_array_file = scanner.next_character() == "["
        while first_character := scanner.next_character():
            where = f"{path}, line {scanner.line}"
            if is_array_file and first_character == "[":
                items: Iterable[Any] = scanner.read_array_items()
            else:
                value = scanner.read_value()
                if is_array_file:  # This value comes after the array's closing bracket.
                    _raise_if_fault(value, where)
                if not isinstance(value, list):
                    yield where, _value_or_fault(value)
                    continue
                items = value  # A line of JSON Lines may hold an array of records.

            for item in items:
                item_number += 1
                yield f"{path}, item {item_number}", _value_or_fault(item)


def stream_records(
    path: Path, kind: type[T], on_torn: Callable[[str], object] | None = None
) -> Iterator[tuple[str, T]]:
    """Yield the place and the value of each record in a file, validated as the type `kind`.

    A bad record raises an error. So does a half-written last line, unless `on_torn` is given. In
    that case the line is skipped, and `on_torn` is called with a message about it.
    """
    return as_records(stream_json(path), kind, on_torn)


def as_records(
    rows: Iterable[tuple[str, Any]], kind: type[T], on_torn: Callable[[str], object] | None = None
) -> Iterator[tuple[str, T]]:
    """Validate each row's value as the type `kind`, and yield it with the row's place.

    A bad record raises an error. So does a half-written last line, unless `on_torn` is given. In
    that case the line is skipped, and `on_torn` is called with a message about it.
    """
    adapter = TypeAdapter(kind)
    for where, value in rows:
        if on_torn and isinstance(value, TornRecord):
            on_torn(f"{where} is half written, and was left out")
            continue
        _raise_if_fault(value, where)
        yield where, validate(adapter, value, where)


def validate(adapter: TypeAdapter[T], value: object, where: str) -> T:
    """Validate `value` with pydantic, and return the result.

    The first mistake raises an `EagleError` that reads "where: field: cause".
    """
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        mistake = error.errors()[0]
        field = ".".join(str(part) for part in mistake["loc"])
        cause = mistake["msg"].removeprefix("Value error, ")
        message_parts = [part for part in (where, field, cause) if part]
        raise EagleError(": ".join(message_parts)) from None


def changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the keys of the `stored` options whose `current` values are different.

    A key that only `current` has is ignored, because a later release may have added that option.
    """
    return [key for key, value in stored.items() if _has_changed(value, current.get(key))]


def _has_changed(stored: Any, current: Any) -> bool:
    """Say whether an option's value differs from its stored value. Dicts are compared by key."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return bool(changed_keys(stored, current))
    # A tuple is stored as a list, so two values are also the same if their JSON is the same.
    return json.dumps(stored) != json.dumps(current) and stored != current


@contextmanager
def _scan(path: Path) -> Iterator[JsonScanner]:
    with open_text(path, mark_errors=True) as file:
        yield JsonScanner(file, path, block_size=_BLOCK, max_value_size=MAX_RECORD)


def _raise_if_fault(value: Any, where: str) -> None:
    if isinstance(value, ValueError):
        raise EagleError(f"{where}: {value}")


def _value_or_fault(value: Any) -> Any:
    """Return the ValueError that `_find_fault` finds in `value`, or `value` if there is none."""
    fault = _find_fault(value, depth=0)
    return value if fault is None else fault


def _find_fault(value: object, depth: int) -> ValueError | None:
    """Return a ValueError for the first fault in a decoded JSON value, or None if it has none.

    A fault is invalid Unicode, nesting that is too deep, or a ValueError that the decoder put in
    place of an object with a duplicate key.
    """
    if isinstance(value, ValueError):
        return value
    if isinstance(value, str) and not is_unicode(value):
        return ValueError("a string is not valid Unicode; save the file as UTF-8")
    if not isinstance(value, dict | list):
        return None
    if depth == MAX_NESTING:
        return ValueError(TOO_DEEP)

    # Most of an answer file is long lists of one type. Those are checked without a Python loop.
    children = value.values() if isinstance(value, dict) else value
    child_types = set(map(type, children))
    if child_types <= _TYPES_WITHOUT_FAULTS:
        return None
    if child_types == {str}:
        return _find_fault("".join(children), depth)

    for child in children:
        if type(child) in _TYPES_WITHOUT_FAULTS:
            continue
        if fault := _find_fault(child, depth + 1):
            return fault
    return None
