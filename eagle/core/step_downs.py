"""Warn of and record every *step down*, which is the switching off of one optimization.

An optimization (a *fast path*) that cannot run or fails its self-check is switched off, and
decoding goes on with the same tokens, only more slowly. Nobody would notice that from the text, so
any code that switches one off must call `StepDowns.add`. That logs a warning, and keeps the reason
for the answer file's `run.hardware`.

Each decoder has a `StepDowns`, and so do the CUDA graphs.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class StepDown(NamedTuple):
    """One fast path that was switched off."""

    subject: str
    """The name of what runs more slowly, such as a model."""
    without: str
    """The name of the optimization that was switched off, such as "flash-attn"."""
    cause: str


class StepDowns:
    """The optimizations that were switched off for one `subject`, such as a model, in order."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self._steps: list[StepDown] = []

    def add(self, without: str, cause: str) -> None:
        """Log and record that the optimization named `without` is off. A repeat is ignored."""
        step = StepDown(self.subject, without, cause)
        if step not in self._steps:
            self._steps.append(step)
            logging.getLogger(__name__).warning("%s runs more slowly, without %s: %s", *step)

    def extend(self, steps: Iterable[StepDown]) -> None:
        """Take over the records of another `StepDowns`, without logging their warnings again."""
        self._steps.extend(steps)

    def __iter__(self) -> Iterator[StepDown]:
        return iter(self._steps)
