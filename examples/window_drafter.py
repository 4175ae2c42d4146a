"""A drafter that runs the whole target on a small part of its cache, as MagicDec does.

In a long text, a step of the target spends most of its time on reading the cache. This drafter
reads only the text's first tokens and its latest ones. It has no weights and no cache of its own.

    PYTHONPATH=examples eagle generate "Hello" --drafter 'window_drafter:WindowDrafter(window=256)'
"""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from eagle.drafters import (
    Committed,
    DraftContext,
    Drafter,
    Drafting,
    DraftTarget,
    Guess,
    TargetCache,
)

FIRST_TOKENS = 4  # Attention puts much weight on a text's first tokens, so they must stay.


class WindowDrafter(Drafter):
    runs_target = True
    joins = True

    def __init__(self, context: DraftContext, window: int = 256) -> None:
        self.target = context.target
        self.window = window

    def start(self, rows: int, capacity: int) -> Drafting:
        return WindowDrafting(self.target, self.window)


class WindowDrafting(Drafting):
    def __init__(self, target: DraftTarget, window: int) -> None:
        self.target = target
        self.window = window

    def begin_tree(self, cache: TargetCache) -> None:
        spans = [[range(FIRST_TOKENS), range(end - self.window, end)] for end in cache.lengths]
        self.walk = self.target.walk(cache, spans=spans)

    def guess(self) -> Guess:
        return Guess(self.walk.logits.log_softmax(-1))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self.walk.descend(parents, tokens)

    # The target's cache holds all the state, so these three methods have nothing to do.

    def advance(self, committed: Committed) -> None:
        pass

    def keep_rows(self, rows: Sequence[int]) -> None:
        pass

    def join(self, other: Self) -> None:
        pass
