"""Postpone Ctrl-C and SIGTERM until training has finished its step and saved a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_EXIT_STATUS_OF_SIGTERM = 128 + signal.SIGTERM  # A shell reports a terminated process this way.


class StopRequest:
    """Records whether a signal has asked the run to stop."""

    def __init__(self) -> None:
        self.has_arrived = False
        self._is_ctrl_c = False

    def handle(self, signal_number: int, frame: object) -> None:
        """Note a signal. A second Ctrl-C interrupts the run at once."""
        if signal_number == signal.SIGINT:
            if self._is_ctrl_c:
                raise KeyboardInterrupt
            self._is_ctrl_c = True
        self.has_arrived = True

    def end_run(self) -> NoReturn:
        """Raise the exception that ends the run as the postponed signal would have ended it."""
        if self._is_ctrl_c:
            raise KeyboardInterrupt
        raise SystemExit(_EXIT_STATUS_OF_SIGTERM)


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    """Send Ctrl-C and SIGTERM to the yielded `StopRequest`, for as long as the block runs."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request  # Python lets only the main thread handle signals, so none arrives here.
        return

    previous_handlers = {
        number: signal.signal(number, request.handle) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
