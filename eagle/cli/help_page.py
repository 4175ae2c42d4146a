"""What a command's help holds, and how it is laid out in a terminal.

The manual's command reference is generated from the same `HelpPage` objects.
"""

import shutil
import textwrap
from dataclasses import dataclass

_MAX_WIDTH = 100
_MIN_WIDTH = 50
_HELP_COLUMN = 26  # An option's help starts in this column, beside or below its flags.


@dataclass(frozen=True)
class Option:
    """One option or positional argument of a command."""

    name: str
    """The option's name in Python, such as `base_model_path`."""
    flags: tuple[str, ...]
    """The option's flag, and then its other spellings. A positional argument has none."""
    value: str
    """The value's placeholder, such as `N` or `{auto,plain}`. It is "" for an on/off flag."""
    help: str
    default: str | None
    """The default as it would be typed, or None if there is no default worth showing."""
    is_required: bool


@dataclass(frozen=True)
class Section:
    """Some options under one heading."""

    title: str
    description: str
    options: list[Option]


@dataclass(frozen=True)
class HelpPage:
    """The whole help of one command. Each option is in exactly one section."""

    usage: str
    description: str
    """The opening text. Blank lines separate its paragraphs, and an indented line is an example."""
    sections: list[Section]

    def render(self) -> str:
        """Return the page as text that fits the terminal."""
        width = min(_MAX_WIDTH, max(_MIN_WIDTH, shutil.get_terminal_size().columns))
        lines = _wrap(f"usage: {self.usage}", width, indent="", later_indent="    ")
        lines.append("")
        for line in self.description.splitlines():
            if not line or line.startswith(" "):
                lines.append(line)  # An example stays on one line, so that it can be copied.
            else:
                lines += _wrap(line, width, indent="", later_indent="")

        for section in self.sections:
            lines += ["", f"{section.title}:"]
            if section.description:
                lines += _wrap(section.description, width, indent="  ", later_indent="  ")
                lines.append("")
            for option in section.options:
                lines += _option_lines(option, width)
        return "\n".join(lines)


def _option_lines(option: Option, width: int) -> list[str]:
    """Lay out an option's flags, with its help beside them, or below them if they are long."""
    text = option.help
    if option.is_required:
        text += " (required)"
    elif option.default is not None:
        text += f" (default: {option.default})"

    invocation = f"{', '.join(option.flags)} {option.value}".strip()
    heading = f"  {invocation}  "
    margin = " " * _HELP_COLUMN
    if len(heading) <= _HELP_COLUMN:
        return _wrap(text, width, indent=heading.ljust(_HELP_COLUMN), later_indent=margin)
    return [heading.rstrip(), *_wrap(text, width, indent=margin, later_indent=margin)]


def _wrap(text: str, width: int, *, indent: str, later_indent: str) -> list[str]:
    """Break a text into lines at its spaces only, so that no flag or path is split."""
    return textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=later_indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
