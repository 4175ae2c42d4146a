"""The errors for mistakes that a user can fix, and helpers that word their messages."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# The advice that `on_out_of_memory` attaches to an error starts with these words.
_ADVICE_PREFIX = "out of memory"


class EagleError(ValueError):
    """A mistake in an option, a file or a model.

    The message names the cause. A command prints it without a traceback, and exits with status 2.
    """


class Unsupported(EagleError):
    """The model is valid, but the chosen way of running it does not support it."""


class PromptTooLong(EagleError):
    """A prompt does not fit in the context, or is over a server's limit."""


class BadImage(EagleError):
    """An image is missing, damaged, too large, or of a kind that the target cannot read."""


class UnsoundPair(EagleError):
    """A tree policy and an acceptance rule together would change the target's distribution."""


class ServerError(EagleError):
    """A remote server has failed, and trying again has not helped or cannot help."""


def require(condition: object, message: str, error: type[EagleError] = EagleError) -> None:
    """Raise `error` with `message` unless `condition` is true."""
    if not condition:
        raise error(message)


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """List the first `limit` names in sorted order and count the others: "a, b and 3 more"."""
    ordered = sorted(str(name) for name in names)
    listing = ", ".join(ordered[:limit])
    if len(ordered) > limit:
        listing += f" and {len(ordered) - limit} more"
    return listing


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has no message."""
    message = str(error).strip()
    if not message:
        return type(error).__name__
    return message.partition("\n")[0]


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    """Attach `advice` to any out-of-memory error that the body of the `with` statement raises.

    `advice` says which option to lower. If such statements are nested, the error keeps the advice
    of the innermost one.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error) and not memory_advice(error):
            error.add_note(f"{_ADVICE_PREFIX}; {advice}")
        raise


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


def memory_advice(error: BaseException) -> str | None:
    """Return the advice that `on_out_of_memory` attached to `error`, if there is any."""
    notes: list[str] = getattr(error, "__notes__", [])
    for note in notes:
        if note.startswith(_ADVICE_PREFIX):
            return note
    return None


def cause_of(error: BaseException) -> str:
    """Describe an error in one line: by its out-of-memory advice, or by its type and message."""
    advice = memory_advice(error)
    if advice:
        return advice
    return f"{type(error).__name__}: {first_line(error)}"


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency. If it is missing, the error names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EagleError(
            f"this needs {module} ({error}); in the checkout, run: pip install '.[{extra}]'"
        ) from None
