"""Drafters, which guess the target's next tokens cheaply.

A drafter only gives probabilities. The engine tells it which tokens the target has kept
(`advance`), asks what may follow each of the tree's deepest nodes (`guess`), and moves it down to
the nodes that the tree policy chose (`descend`). The target verifies every draft, so under a
lossless rule a poor drafter costs speed, but never changes the output.

| `--drafter`     | File                  | Guesses come from                          |
|-----------------|-----------------------|--------------------------------------------|
| `eagle`, `head` | `head.py`             | a trained head on the target's features    |
| `assistant`     | `assistant.py`        | Gemma 4's assistant, on the target's cache |
| `model`         | `model.py`            | a small language model                     |
| `model`         | `retokenized.py`      | a small model that has another tokenizer   |
| `self`          | `self_speculation.py` | the target, without some of its layers     |
| `lookup`        | `lookup.py`           | repeats within the request's own text      |
| `memory`        | `memory.py`           | earlier answers                            |

A `DrafterLoader` (`loader.py`) checks a drafter against the target, and loads its weights.
This module exports the names for writing a drafter (docs/reference/plugins.md).
"""

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.core.target_cache import TargetCache
from eagle.drafters.loader import DraftContext
from eagle.drafters.target import DraftTarget, TargetWalk

__all__ = [
    "Committed",
    "DraftContext",
    "DraftTarget",
    "Drafter",
    "Drafting",
    "Guess",
    "TargetCache",
    "TargetWalk",
]
