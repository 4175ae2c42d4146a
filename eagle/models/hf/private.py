"""Read private attributes of transformers and its libraries, which a new version may remove."""

from typing import Any

import transformers

from eagle.errors import Unsupported


def private(owner: object, name: str) -> Any:
    """Return a private attribute of an object or a class. Raise `Unsupported` if it is missing."""
    try:
        return getattr(owner, name)
    except AttributeError:
        owner_name = owner.__name__ if isinstance(owner, type) else type(owner).__name__
        raise Unsupported(
            f"{owner_name}.{name} is missing under transformers {transformers.__version__}; "
            "install the version of transformers that this package requires"
        ) from None


def private_list(owner: object, name: str) -> list[str]:
    """Return a private attribute that holds a collection of names, as a list. None becomes []."""
    names = private(owner, name)
    return [] if names is None else list(names)
