"""Parse a command's flags, and turn a user's mistake into a message and exit status 2."""

import argparse
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from eagle.errors import EagleError, first_line, memory_advice
from eagle.utils.progress import show_progress
from eagle.utils.terminal import printable

T = TypeVar("T")
# A command takes its arguments and the program's name. It may return an exit status.
Command = Callable[[Sequence[str], str], int | None]


class Main(Protocol):
    def __call__(self, argv: Sequence[str] | None = None) -> int: ...


def as_main(command: Command, program: str) -> Main:
    def main(argv: Sequence[str] | None = None) -> int:
        """Run with `argv`, or else with the process's arguments, and return the exit status."""
        try:
            return run_command(command, sys.argv[1:] if argv is None else argv, program)
        except SystemExit as ended:  # The parser raises this after --help or a mistake.
            return int(ended.code or 0)

    return main


def parse(
    kind: type[T],
    arguments: Sequence[str],
    program: str,
    default: T | None = None,
    description: str | None = None,
) -> T:
    import tyro

    config = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    # tyro would drop the docstring's example, and keep the line breaks inside its paragraphs.
    description = re.sub(r"(?<=\S)\n(?=\S)", " ", description or inspect.getdoc(kind) or "")
    extra: dict[str, Any] = {} if default is None else {"default": default}
    return tyro.cli(
        kind, args=arguments, prog=program, description=description, config=config, **extra
    )


def parse_path(flag: str, arguments: Sequence[str]) -> Path | None:
    """Read one flag before the others, because its file gives their defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spellings = {flag, "--" + flag[2:].replace("-", "_")}
    parser.add_argument(*spellings, dest="path", type=Path, nargs="?")
    return parser.parse_known_args(arguments)[0].path


def run_command(command: Command, arguments: Sequence[str], program: str) -> int:
    # The locale may be unable to encode a model's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with show_progress():
            status = command(arguments, program)
        sys.stdout.flush()
    except BrokenPipeError:  # This happens in `eagle generate ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (EagleError, OSError) as error:
        print(printable(f"{program}: error: {error}"), file=sys.stderr)
        return 2
    except (RuntimeError, MemoryError) as error:
        if not (advice := memory_advice(error)):
            raise
        print(printable(f"{program}: error: {advice} ({first_line(error)})"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\n{program}: interrupted; what was written is kept", file=sys.stderr)
        return 130
    return status or 0
