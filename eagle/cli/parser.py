"""Turn a command's flags into a dataclass of options, or show the command's help."""

import argparse
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic, TypeVar

import tyro

from eagle.cli.describing import describe_options
from eagle.cli.help_page import HelpPage

T = TypeVar("T")

# This matches a line break inside a paragraph, but not one before a blank or an indented line.
_SOFT_LINE_BREAK = re.compile(r"(?<=\S)\n(?=\S)")


@dataclass(frozen=True)
class Parser(Generic[T]):
    """The command line of one command."""

    options_class: type[T]
    """A dataclass whose fields are options, or groups of options. Each option becomes a flag."""
    common: str = ""
    """The names of the options that the help lists first, separated by spaces."""
    description: str | None = None
    """The text that opens the help. The default is the docstring of `options_class`."""

    def parse(self, arguments: Sequence[str], program: str, defaults: T | None = None) -> T:
        """Parse `arguments`. An option without a flag takes its value from `defaults`, if given.

        This raises `SystemExit` after it has shown the help, or has reported a mistaken flag.
        """
        if _asks_for_help(arguments):
            print(self.help_page(program, defaults).render())
            raise SystemExit(0)

        settings: dict[str, Any] = {}
        if defaults is not None:
            settings["default"] = defaults
        return tyro.cli(
            self.options_class,
            args=arguments,
            prog=program,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
            **settings,
        )

    def help_page(self, program: str, defaults: T | None = None) -> HelpPage:
        """Return the help of the command, whose name is `program`."""
        names_to_list_first = self.common.split()
        sections = describe_options(self.options_class, defaults, names_to_list_first)
        usage = [program]
        for section in sections:
            for option in section.options:
                if option.flags and option.is_required:
                    usage += [option.flags[0], option.value]
                elif not option.flags:
                    usage.append(option.value if option.is_required else f"[{option.value}]")
        usage.append("[OPTIONS]")

        description = self.description or inspect.getdoc(self.options_class) or ""
        return HelpPage(" ".join(usage), _SOFT_LINE_BREAK.sub(" ", description), sections)


def _asks_for_help(arguments: Sequence[str]) -> bool:
    """Say whether -h or --help is given. Whatever follows a bare `--` is not a flag."""
    flags = takewhile(lambda argument: argument != "--", arguments)
    return any(argument in ("-h", "--help") for argument in flags)


def peek_path(flag: str, arguments: Sequence[str]) -> Path | None:
    """Return the path given after `flag`, without parsing the other arguments.

    A flag such as --preset must be read first, because its file holds the other flags' defaults.
    """
    value = _peek_value(flag, arguments)
    return None if value is None else Path(value)


def is_given(flag: str, arguments: Sequence[str]) -> bool:
    """Say whether a flag that takes a value is on the command line, even with its default value."""
    return _peek_value(flag, arguments) is not None


def _peek_value(flag: str, arguments: Sequence[str]) -> str | None:
    """Return the value given after `flag`, which may be spelled with hyphens or underscores."""
    with_underscores = "--" + flag.removeprefix("--").replace("-", "_")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*{flag, with_underscores}, dest="value", nargs="?")
    known, _ = parser.parse_known_args(arguments)
    return known.value
