"""Progress for long work, on standard error."""

import sys
from typing import Any

from tqdm.auto import tqdm


def progress_bar(description: str, total: int, unit: str, *, done: int = 0) -> "tqdm[Any]":
    # A log file gets a line now and then, not a redraw for every update.
    interval = 0.1 if sys.stderr.isatty() else 15.0
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=done,
        mininterval=interval,
        miniters=0,  # so that update(0) keeps the clock running during a long item
        smoothing=0,
    )
