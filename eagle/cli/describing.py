"""Describe a dataclass of options as the sections of a help page.

tyro parses the flags, but its help lists them strictly class by class. A command's common options
come from several classes, such as the target's, the drafter's and the sampling's, so this file
builds the help itself, from the same fields, annotations and docstrings that tyro reads.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from tyro.conf import FlagCreatePairsOff, Positional, Suppress, UseAppendAction

from eagle.cli.help_page import Option, Section
from eagle.options import flag

_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}


def describe_options(options_class: type, defaults: Any, common: Sequence[str]) -> list[Section]:
    """Return the sections of a command's help: its arguments, its `common` options, and the rest.

    `common` names the options to list first. `defaults` is None, or an instance of `options_class`
    whose values replace the fields' defaults.
    """
    class_sections = _class_sections(options_class, defaults)
    options = {option.name: option for section in class_sections for option in section.options}
    arguments = [option for option in options.values() if not option.flags]
    common_options = [options[name] for name in common]
    sections = [Section("Arguments", "", arguments), Section("Common options", "", common_options)]

    # The first section is the command's own class, whose docstring already opens the help.
    class_sections[0] = replace(
        class_sections[0], title="Other options" if common else "Options", description=""
    )
    for section in class_sections:
        remaining = [
            option for option in section.options if option.flags and option.name not in common
        ]
        sections.append(replace(section, options=remaining))
    return [section for section in sections if section.options]


def _class_sections(options_class: type, defaults: Any) -> list[Section]:
    """Return a section for the class's own options, and then one for each group nested in it."""
    annotations = get_type_hints(options_class, include_extras=True)
    docstrings = _field_docstrings(options_class)
    options = []
    nested_sections = []
    for field in fields(options_class):
        value_type, markers = _unwrap(annotations[field.name])
        default = _default_of(field, defaults)
        if is_dataclass(value_type):
            nested_sections += _class_sections(value_type, default)  # type: ignore[arg-type]
        elif Suppress not in markers:
            docstring = docstrings.get(field.name, "")
            options.append(_describe_field(field, value_type, markers, default, docstring))

    # The title is the class's name in words: `TargetOptions` becomes "Target options".
    title = " ".join(re.findall(r"[A-Z][a-z]*", options_class.__name__)).capitalize()
    description = " ".join((inspect.getdoc(options_class) or "").split())
    return [Section(title, description, options), *nested_sections]


def _describe_field(
    field: Field[Any], value_type: Any, markers: list[Any], default: Any, docstring: str
) -> Option:
    flags = [flag(field.name)]
    placeholder = _placeholder(value_type)
    if UseAppendAction in markers:  # The flag is repeated, with one value each time.
        placeholder = placeholder.removesuffix(" ...")
        docstring += " This flag may be repeated."
    if value_type is bool and default is True and FlagCreatePairsOff not in markers:
        flags.append(flag(f"no_{field.name}"))

    # An annotation from `tyro.conf.arg(...)` may give further spellings of the flag (`aliases`),
    # and another placeholder (`metavar`).
    for marker in markers:
        flags += getattr(marker, "aliases", None) or ()
        placeholder = getattr(marker, "metavar", None) or placeholder

    if Positional in markers:
        flags = []
        placeholder = field.name.upper()
    return Option(
        name=field.name,
        flags=tuple(flags),
        value=placeholder,
        help=docstring,
        # A field with `repr=False` holds a secret, such as a key, so its default is not shown.
        default=_spell_default(default) if field.repr else None,
        is_required=default is MISSING,
    )


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    """Strip `Annotated` and `| None` from a type. Return the bare type and its annotations."""
    markers: list[Any] = []
    while get_origin(annotation) in (Annotated, Union, UnionType):
        if get_origin(annotation) is Annotated:
            markers += annotation.__metadata__
        annotation = next(member for member in get_args(annotation) if member is not NoneType)
    return annotation, markers


def _placeholder(value_type: Any) -> str:
    """Return what stands for a value of this type after a flag, such as `N` or `{auto,plain}`."""
    if value_type is bool:
        return ""
    if get_origin(value_type) is Literal:
        return "{" + ",".join(get_args(value_type)) + "}"
    if get_origin(value_type) is tuple:
        return " ".join(_placeholder(member) for member in get_args(value_type))
    if value_type is Ellipsis:
        return "..."
    return _PLACEHOLDERS.get(value_type, "TEXT")


def _default_of(field: Field[Any], defaults: Any) -> Any:
    """Return the field's default, or `MISSING` if the option is required."""
    if defaults is not None:
        return getattr(defaults, field.name)
    if field.default_factory is not MISSING:
        return field.default_factory()
    return field.default


def _spell_default(default: Any) -> str | None:
    """Spell a default as it would be typed. Return None for one that means "not given"."""
    if default is False or default in (MISSING, None, (), Path()):
        return None
    if default is True:
        return "on"
    if isinstance(default, tuple):
        return " ".join(str(value) for value in default)
    return textwrap.shorten(str(default), width=70, placeholder=" ...")


def _field_docstrings(options_class: type) -> dict[str, str]:
    """Read the docstring below each field from the source of the class and of its bases."""
    docstrings = {}
    for base in reversed(options_class.__mro__):
        if not is_dataclass(base):
            continue
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings
