"""Run a command: show its progress, and turn a user's mistake into a message and exit status 2."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from eagle.cli.parser import Parser
from eagle.errors import EagleError, first_line, memory_advice
from eagle.utils.progress import is_progress_shown, show_progress
from eagle.utils.terminal import printable

T = TypeVar("T")
# A command takes its arguments and the program's name. It may return an exit status.
Command = Callable[[Sequence[str], str], int | None]

_MISTAKE_STATUS = 2
# Shells report a process that a signal has ended as 128 plus the signal's number.
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141

_log = logging.getLogger(__name__)


class Main(Protocol):
    """The `main` function of a script."""

    def __call__(self, argv: Sequence[str] | None = None) -> int: ...


def as_main(command: Command, program: str) -> Main:
    """Wrap a command as a script's `main`, which returns its exit status and never exits."""

    def main(argv: Sequence[str] | None = None) -> int:
        """Run with `argv`, or else with the process's arguments, and return the exit status."""
        arguments = sys.argv[1:] if argv is None else argv
        try:
            return run_command(command, arguments, program)
        except SystemExit as exit_request:  # The parser raises this after --help or a mistake.
            return int(exit_request.code or 0)

    return main


def parse(
    options_class: type[T], arguments: Sequence[str], program: str, default: T | None = None
) -> T:
    """Parse a script's flags into `options_class`. This is a shortcut for `Parser.parse`."""
    return Parser(options_class).parse(arguments, program, default)


def announce(program: str, activity: str) -> None:
    """Say on standard error what a command is about to do. Call this before importing torch."""
    if is_progress_shown():
        _log.info("%s: %s", program, printable(activity))


@contextmanager
def starting_up() -> Iterator[None]:
    """Keep Python's garbage collector away from the objects that are made inside this context.

    Importing torch and transformers makes about a million objects that last as long as the process.
    Scanning them again and again, and once more at exit, would take over a second.
    """
    if "torch" in sys.modules:  # The command was called from a program that is already running.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Let the last collection free Triton's objects. Triton would report them as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()


def run_command(command: Command, arguments: Sequence[str], program: str) -> int:
    """Run a command, and return its exit status."""
    # If the locale cannot encode a character that a model wrote, an escape is printed in its place.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with show_progress():
            status = command(arguments, program)
        sys.stdout.flush()
    except BrokenPipeError:
        # The pipe's reader has exited, as in `eagle generate ... | head`. Python flushes standard
        # output again at exit, so it is redirected to the null device to keep that flush from
        # failing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (EagleError, OSError) as error:
        return _report_mistake(program, str(error))
    except (RuntimeError, MemoryError) as error:
        advice = memory_advice(error)
        if not advice:
            raise
        return _report_mistake(program, f"{advice} ({first_line(error)})")
    except KeyboardInterrupt:
        print(f"\n{program}: interrupted; what was written is kept", file=sys.stderr)
        return _INTERRUPTED_STATUS
    return 0 if status is None else status


def _report_mistake(program: str, message: str) -> int:
    print(printable(f"{program}: error: {message}"), file=sys.stderr)
    return _MISTAKE_STATUS
