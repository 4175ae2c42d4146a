"""Tell the user what a long job is doing, on standard error.

`progress_bar` counts the items of a loop, and `stage` shows a clock for work that has nothing to
count, such as loading a model. Both are silent unless the `eagle` logger lets INFO messages
through. `show_progress` turns those messages on, and every command runs inside it.

A terminal gets a line that is redrawn in place. A log file or a pipe gets whole lines instead: one
at the start, one at most every 15 seconds, and one at the end.
"""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 15.0
_SECONDS_BETWEEN_CLOCK_TICKS = 0.5
_CLOCK_FORMAT = "{desc} [{elapsed}]"
_LOG_LINE_FORMAT = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"

_log = logging.getLogger(__name__)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show stages, progress bars and notes on standard error, as the commands do.

    Without this, the Python API logs only warnings.

    ```python
    with eagle.show_progress():
        model = eagle.load()
    ```
    """
    logger = logging.getLogger("eagle")
    if any(isinstance(handler, _AboveBarsHandler) for handler in logger.handlers):
        yield  # An enclosing `show_progress` has already installed the handler.
        return

    handler = _AboveBarsHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def progress_bar(description: str, total: int | None, unit: str, *, done: int = 0) -> "tqdm[Any]":
    """Return a tqdm bar for a loop over `total` items, of which `done` are already finished.

    Use the bar in a `with` statement. `total` is None if the number of items is unknown.
    """
    bar_format = None
    if total and not sys.stderr.isatty():
        bar_format = _LOG_LINE_FORMAT
    return _new_bar(desc=description, total=total, unit=unit, initial=done, bar_format=bar_format)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Show `description` with a running clock while the body of the `with` statement runs.

    A stage that ends within half a second shows nothing, so it is fine to wrap work that is usually
    cached. A background thread updates the clock, so keep stages out of code that is being timed.
    """
    if not is_progress_shown():
        yield
        return

    finished = threading.Event()
    clock = threading.Thread(target=_run_clock, args=(description, finished), daemon=True)
    clock.start()
    try:
        yield
    finally:
        finished.set()
        clock.join()


def is_progress_shown() -> bool:
    """Say whether this process reports progress. In a distributed run, only rank 0 does."""
    return _log.isEnabledFor(logging.INFO) and os.environ.get("RANK", "0") == "0"


def _run_clock(description: str, finished: threading.Event) -> None:
    if finished.wait(_SECONDS_BETWEEN_CLOCK_TICKS):
        return
    with _new_bar(desc=description, bar_format=_CLOCK_FORMAT) as clock:
        while not finished.wait(_SECONDS_BETWEEN_CLOCK_TICKS):
            clock.update(0)


def _new_bar(**settings: Any) -> "tqdm[Any]":
    if sys.stderr.isatty():
        settings["mininterval"] = _SECONDS_BETWEEN_REDRAWS
        settings["leave"] = None  # A bar that is nested in another disappears when it ends.
    else:
        settings["mininterval"] = _SECONDS_BETWEEN_LOG_LINES
        settings["file"] = _LogLines()
        settings["position"] = 0  # Any other position would write codes that move the cursor.
    return tqdm(
        miniters=0,  # This lets `update(0)` refresh the clock during a long item.
        smoothing=0,
        disable=not is_progress_shown(),
        **settings,
    )


class _LogLines(io.TextIOBase):
    """A file for tqdm that turns each redraw of a bar into one log message."""

    def write(self, text: str) -> int:
        line = text.strip()
        if line:
            _log.info("%s", line)
        return len(text)


class _AboveBarsHandler(logging.Handler):
    """A log handler that prints to standard error without breaking a bar that is being drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Taking tqdm's lock here could deadlock, because a bar holds that lock while it waits
            # to log through this handler.
            tqdm.write(self.format(record), file=sys.stderr, nolock=True)
        except Exception:  # As with logging's own handlers, a failure must not end the job.
            self.handleError(record)
