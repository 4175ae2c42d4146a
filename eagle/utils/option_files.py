"""Make a command's options from a TOML file, or from the keywords of a Python call.

A command's options are a dataclass. Each field is either one option or a nested dataclass, which is
called a group. TOML files and keywords are flat, as flags are: they name an option without its
group.
"""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast, get_origin

from pydantic import TypeAdapter

from eagle.errors import EagleError, require, some_of
from eagle.utils.files import read_text
from eagle.utils.records import validate

T = TypeVar("T")

# A file cannot set these fields. `recipe`, `preset` and `file` each name another file of options.
# The two `_is_given` fields record that a flag was typed on the command line.
_COMMAND_LINE_ONLY = ("recipe", "preset", "file", "length_is_given", "limit_is_given")
_OPTIONS_OF_SEVERAL_TEXTS = ("stop", "bad_words")
_OPTIONS_OF_JSON_TEXT = ("json_schema", "chat_template_kwargs", "head_config", "processor_kwargs")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file whose keys are the names of flags, and return its values by option name.

    A key may be written with hyphens or with underscores. The result has underscores.
    """
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{path} is not valid TOML: {error}") from None
    return as_options(table, path)


def as_options(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Replace the hyphens in a table's keys with underscores. An error names the file `path`."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    require(len(values) == len(table), f"{path} gives one option in two spellings")
    return values


def make_options(
    kind: type[T], values: Mapping[str, Any], source: object, command: str | None = None
) -> T:
    """Build the options dataclass `kind` from flat `values`, and validate them.

    `source` says where the values came from, and appears in error messages. If an option is
    unknown, the message also points to `eagle COMMAND --help` for the given `command`.
    """
    unused = {name: _in_command_line_form(name, value) for name, value in values.items()}
    nested = _take_values_for(kind, unused)

    reference = f"eagle {command} --help" if command else "docs/reference/api.md"
    require(not unused, f"{source} has unknown options: {some_of(unused)}; see {reference}")
    return validate(_adapter(cast(type, kind)), nested, str(source))


def _take_values_for(group: Any, unused: dict[str, Any]) -> dict[str, object]:
    """Move the values for the dataclass `group` out of `unused`, and into a nested dict."""
    nested: dict[str, object] = {}
    for field in fields(group):
        if is_dataclass(field.type):
            nested[field.name] = _take_values_for(field.type, unused)
        elif field.name in unused and field.name not in _COMMAND_LINE_ONLY:
            nested[field.name] = unused.pop(field.name)
    return nested


def flat_values(options: Any) -> dict[str, Any]:
    """Flatten a dataclass of options into one dict by name. This reverses `make_options`."""
    values: dict[str, Any] = {}
    for field in fields(options):
        if field.name in _COMMAND_LINE_ONLY:
            continue
        value = getattr(options, field.name)
        if is_dataclass(field.type):
            values |= flat_values(value)
        else:
            values[field.name] = value
    return values


def options_with_several_values(kind: Any) -> set[str]:
    """Return the names of the options in the dataclass `kind` whose value is itself a list."""
    names = set()
    for field in fields(kind):
        if is_dataclass(field.type):
            names |= options_with_several_values(field.type)
        elif get_origin(field.type) is tuple:
            names.add(field.name)
    return names


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the arguments that give a command these options. A value of None is left out."""
    arguments = []
    for name, given_value in values.items():
        flag = name.replace("_", "-")
        value = _in_command_line_form(name, given_value)
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            # An option such as --logit-bias holds pairs, which the command line lays end to end.
            items = [item if isinstance(item, list | tuple) else [item] for item in value]
            arguments += [f"--{flag}", *(str(part) for item in items for part in item)]
        elif value is not None:
            arguments.append(f"--{flag}={value}")  # The = allows a value that begins with a dash.
    return arguments


@cache
def _adapter(kind: type[T]) -> Any:
    return TypeAdapter(kind)


def _in_command_line_form(name: str, value: Any) -> Any:
    """Convert a value that is natural in Python, such as a path or a dict, to its flag's type."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)

    is_from_torch = type(value).__module__ == "torch"
    if is_from_torch and name.endswith(("device", "dtype")):
        return str(value).removeprefix("torch.")

    if name in _OPTIONS_OF_SEVERAL_TEXTS and isinstance(value, str):
        return (value,)
    if name in _OPTIONS_OF_JSON_TEXT and isinstance(value, Mapping):
        return json.dumps(value, default=repr)
    if name == "logit_bias" and isinstance(value, Mapping):
        return tuple(value.items())
    if name == "tree_choices" and isinstance(value, list | tuple):
        paths = [list(path) if isinstance(path, tuple) else path for path in value]
        return str(paths)
    return value
