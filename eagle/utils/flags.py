"""tyro's annotations for options. They are optional, so that the GPU check runs without tyro."""

from typing import TYPE_CHECKING, Annotated, TypeVar

try:
    from tyro.conf import Suppress as Suppress
    from tyro.conf import UseAppendAction as UseAppendAction
    from tyro.conf import arg as arg
except ImportError:
    if not TYPE_CHECKING:
        Suppress = UseAppendAction = Annotated[TypeVar("T"), None]
        arg = dict
