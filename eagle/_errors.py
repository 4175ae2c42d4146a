"""The error for mistakes that a user can fix."""

import importlib
from collections.abc import Iterable
from typing import Any


class EagleError(ValueError):
    """A bad option, file or model. The message names the cause; commands exit with status 2."""


class Unsupported(EagleError):
    """A sound model that the fast decoder cannot run."""


class UnsoundPair(EagleError):
    """A tree and a rule that together would not keep the target's law."""


def require(condition: object, message: str, error: type[EagleError] = EagleError) -> None:
    if not condition:
        raise error(message)


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """List a few names in a message, and count the rest."""
    ordered = sorted(map(str, names))
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EagleError(
            f"this needs {module} ({error}); in the checkout, run: pip install '.[{extra}]'"
        ) from None
