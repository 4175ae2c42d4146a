"""Announce and record every step down from the fastest way to run a model.

A fast path that fails its check is left out, and decoding goes on with the same tokens, only more
slowly. Nobody would notice that from the text, so no code steps down without calling
`StepDowns.add`. That logs a warning, and keeps the step for the answer file's `run.hardware`.

Each decoder has a `StepDowns`, and so do the CUDA graphs. `Models.step_downs` gathers them.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class StepDown(NamedTuple):
    subject: str  # What runs more slowly, such as a model's name.
    without: str  # What it has lost, such as "the tuned path" or "flash-attn".
    cause: str


class StepDowns:
    """The steps down of one subject, in the order in which they happened."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self._steps: list[StepDown] = []

    def add(self, without: str, cause: str) -> None:
        """Warn of a step down, and keep it. The same step is announced only once."""
        step = StepDown(self.subject, without, cause)
        if step not in self._steps:
            self._steps.append(step)
            logging.getLogger(__name__).warning("%s runs more slowly, without %s: %s", *step)

    def extend(self, steps: Iterable[StepDown]) -> None:
        """Keep steps that have been announced already."""
        self._steps.extend(steps)

    def __iter__(self) -> Iterator[StepDown]:
        return iter(self._steps)
