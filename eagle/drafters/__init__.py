"""Drafters, which guess the target's next tokens cheaply.

A drafter only gives probabilities. The engine tells it which tokens the target has kept
(`advance`), asks what may follow each of the tree's deepest nodes (`guess`), and moves it down to
the nodes that the tree policy chose (`descend`). The target verifies every draft, so under a
lossless rule a poor drafter costs speed, but never changes the output.

| `--drafter`             | File             | Guesses come from                          |
|-------------------------|------------------|--------------------------------------------|
| `eagle` and other heads | `head.py`        | a trained head on the target's features    |
| `assistant`             | `assistant.py`   | Gemma 4's assistant, on the target's cache |
| `model`                 | `model.py`       | a small language model                     |
| `model`                 | `retokenized.py` | a small model that has another tokenizer   |
| `lookup`                | `lookup.py`      | repeats within the request's own text      |
| `memory`                | `memory.py`      | earlier answers                            |

A `DrafterLoader` (`loader.py`) checks a drafter against the target, and loads its weights.
This module exports the names for writing a drafter (docs/reference/plugins.md).
"""

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.drafters.loader import DraftContext

__all__ = ["Committed", "DraftContext", "Drafter", "Drafting", "Guess"]
