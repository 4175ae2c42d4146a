"""EAGLE speculative decoding. docs/reference/api.md and each module's `__all__` list the
public names.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagle.errors import EagleError
from eagle.options import SamplingParams
from eagle.utils.progress import show_progress
from eagle.version import __version__

if TYPE_CHECKING:
    from eagle.api import Answer, Answers, Model, load

__all__ = [
    "Answer",
    "Answers",
    "EagleError",
    "Model",
    "SamplingParams",
    "__version__",
    "load",
    "show_progress",
]


def __getattr__(name: str) -> Any:
    """Import the Python API at its first use, because it imports torch."""
    if name in __all__:
        return getattr(import_module("eagle.api"), name)
    raise AttributeError(f"module 'eagle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
