"""The error for mistakes that a user can fix."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_OUT_OF_MEMORY = "out of memory"


class EagleError(ValueError):
    """A bad option, file or model. The message names the cause; commands exit with status 2."""


class Unsupported(EagleError):
    """The model is valid, but this way of running it cannot."""


class PromptTooLong(EagleError):
    """A prompt does not fit in the context, or is over a server's limit."""


class UnsoundPair(EagleError):
    """A tree and a rule together would change the target's distribution."""


class ServerError(EagleError):
    """Another server has failed, and trying again has not helped or cannot help."""


def require(condition: object, message: str, error: type[EagleError] = EagleError) -> None:
    if not condition:
        raise error(message)


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """List a few names in a message, and count the rest."""
    ordered = sorted(map(str, names))
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    """Add `advice` to an out-of-memory error, to say which option to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        says_so = "out of memory" in str(error) or "can't allocate memory" in str(error)
        if (says_so or isinstance(error, MemoryError)) and not memory_advice(error):
            error.add_note(f"{_OUT_OF_MEMORY}; {advice}")
        raise


def memory_advice(error: BaseException) -> str | None:
    notes: list[str] = getattr(error, "__notes__", [])
    return next((note for note in notes if note.startswith(_OUT_OF_MEMORY)), None)


def cause_of(error: BaseException) -> str:
    """Say in one line why decoding failed."""
    return memory_advice(error) or f"{type(error).__name__}: {first_line(error)}"


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EagleError(
            f"this needs {module} ({error}); in the checkout, run: pip install '.[{extra}]'"
        ) from None
