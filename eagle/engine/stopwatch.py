"""Time the three phases of a round: drafting, verifying, and everything else.

A GPU runs behind the host, so the host's clock would not show where its time goes. The stopwatch
therefore only queues a timestamp on the device, called a *mark*, at each change of phase. The times
between the marks are read later, when the device has reached them, so timing never makes the host
wait.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

import torch

from eagle.backends.devices import hardware_of
from eagle.core.policy import Clock

Phase = Literal["draft", "verify", "other"]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Lap(NamedTuple):
    """An unbroken stretch of one phase, between two marks."""

    phase: Phase
    start: Any
    end: Any


Laps = deque[Lap]


def timed(phase: Phase) -> Callable[[_Method], _Method]:
    """Decorate a method so that its time counts towards `phase`. Its object needs a `stopwatch`."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def timed_method(self: Any, *arguments: Any) -> Any:
            with self.stopwatch.phase(phase):
                return method(self, *arguments)

        return cast(_Method, timed_method)

    return decorate


@dataclass
class Measurement:
    seconds: float = 0.0
    """This is filled in when the context of `Stopwatch.measuring` ends."""


class Stopwatch:
    """Records the time of each phase as a series of laps, and sums them in `read`."""

    def __init__(self, device: torch.device, clock: Clock) -> None:
        self.clock = clock
        self._timer = hardware_of(device).new_timer(clock)
        self._laps: Laps = deque()
        self._phase: Phase | None = None
        self._phase_start: Any = None

    @contextmanager
    def phase(self, phase: Phase | None) -> Iterator[None]:
        """Count the time inside this context towards `phase`, and not towards any enclosing phase.

        With a `phase` of None, the time is not counted at all.
        """
        enclosing_phase = self._switch_to(phase)
        try:
            yield
        finally:
            self._switch_to(enclosing_phase)

    def take(self) -> Laps:
        """Remove and return the laps so far. `read` omits them until `put_back` restores them."""
        laps = self._laps
        self._laps = deque()
        return laps

    def put_back(self, laps: Laps) -> None:
        self._laps.extendleft(reversed(laps))

    def read(self, *, wait: bool = False) -> dict[str, float]:
        """Return each phase's seconds since the last call of this method.

        Without `wait`, a lap that the device has not finished yet is left for the next call.
        """
        if wait and self._laps:
            self._timer.wait_for(self._laps[-1].end)
        seconds = dict.fromkeys(get_args(Phase), 0.0)
        while self._laps and self._timer.is_reached(self._laps[0].end):
            lap = self._laps.popleft()
            seconds[lap.phase] += self._timer.seconds_between(lap.start, lap.end)
        return seconds

    def forget(self) -> None:
        """Drop the laps that `read` has not reported yet."""
        self._laps.clear()

    @contextmanager
    def measuring(self) -> Iterator[Measurement]:
        """Time the work inside this context by itself, so that it counts towards no round."""
        measurement = Measurement()
        earlier_laps = self.take()
        with self.phase("other"):
            yield measurement
        measurement.seconds = sum(self.read(wait=True).values())
        self._laps = earlier_laps

    def _switch_to(self, phase: Phase | None) -> Phase | None:
        """End the current lap and start one of `phase`. Return the phase that has just ended."""
        previous_phase = self._phase
        now = self._mark()
        if previous_phase:
            self._laps.append(Lap(previous_phase, self._phase_start, now))
        self._phase = phase
        self._phase_start = now
        return previous_phase

    def _mark(self) -> Any:
        return self._timer.mark()
