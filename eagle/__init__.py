"""EAGLE speculative decoding.

A small drafter guesses a tree of next tokens, and the target model verifies the whole tree in one
forward pass. The result is the text that the target would write alone, in fewer passes.

```python
import eagle

model = eagle.load()
(answer,) = model.generate(["Why is the sea salty?"], max_new_tokens=64)
print(answer.text, answer.tau)
```

The public names are listed in docs/reference/api.md, and in each public module's `__all__`.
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
    """Import the Python API at its first use, so that `import eagle` does not import torch."""
    if name in __all__:
        return getattr(import_module("eagle.api"), name)
    raise AttributeError(f"module 'eagle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
