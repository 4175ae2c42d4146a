"""Make a command's options from a TOML file, or from the keywords of a Python call."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from eagle.errors import EagleError, require, some_of
from eagle.utils.files import read_text
from eagle.utils.records import validate

T = TypeVar("T")
# A file of options can neither name another such file, nor pass its values off as flags.
_FILE_OPTIONS = ("recipe", "preset", "file", "length_is_given", "limit_is_given")


def read_toml(path: Path) -> dict[str, Any]:
    """The keys are the names of flags, with hyphens or underscores."""
    try:
        written = tomllib.loads(read_text(path))
    except EagleError:
        raise
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{path} is not valid TOML: {error}") from None
    return as_options(written, path)


def as_options(written: dict[str, Any], path: Path) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in written.items()}
    require(len(values) == len(written), f"{path} gives one option in two spellings")
    return values


def make_options(
    kind: type[T], values: Mapping[str, Any], source: object, command: str | None = None
) -> T:
    """Sort flat `values` into `kind`, a dataclass whose fields are options or groups of options.

    Errors name `source`, and point to the help of `command`.
    """
    left = {name: _plain(name, value) for name, value in values.items()}

    def claim(group: Any) -> dict[str, object]:
        return {
            each.name: claim(each.type) if is_dataclass(each.type) else left.pop(each.name)
            for each in fields(group)
            if is_dataclass(each.type) or (each.name in left and each.name not in _FILE_OPTIONS)
        }

    nested = claim(kind)
    see = f"eagle {command} --help" if command else "docs/reference/api.md"
    require(not left, f"{source} has unknown options: {some_of(left)}; see {see}")
    return validate(_adapter(cast(type, kind)), nested, str(source))


def flat_values(options: Any) -> dict[str, Any]:
    """Undo `make_options`."""
    values: dict[str, Any] = {}
    for each in fields(options):
        value = getattr(options, each.name)
        if each.name not in _FILE_OPTIONS:
            values |= flat_values(value) if is_dataclass(each.type) else {each.name: value}
    return values


@cache
def _adapter(kind: type[T]) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _plain(name: str, value: Any) -> Any:
    """Spell a value as the command line would, where Python has a more natural form for it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "torch" and name.endswith(("device", "dtype")):
        return str(value).removeprefix("torch.")
    if name in ("stop", "bad_words") and isinstance(value, str):
        return (value,)
    if name == "logit_bias" and isinstance(value, Mapping):
        return tuple(value.items())
    if name in ("json_schema", "chat_template_kwargs", "head_config") and isinstance(
        value, Mapping
    ):
        return json.dumps(value, default=repr)
    if name == "tree_choices" and isinstance(value, list | tuple):
        return str([list(path) if isinstance(path, tuple) else path for path in value])
    return value
