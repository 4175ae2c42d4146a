"""The annotations from tyro that say how a field of an options class appears as a flag."""

from tyro.conf import Suppress, UseAppendAction, arg

__all__ = ["Suppress", "UseAppendAction", "arg"]
