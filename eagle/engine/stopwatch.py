"""Time the phases of a round. A GPU runs behind the host, so CUDA events time it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, TypeVar, cast, get_args

import torch

from eagle.core.policy import Clock

Phase = Literal["draft", "verify", "other"]
Laps = deque[tuple[Phase, Any, Any]]  # Each has its start and its end.
_Method = TypeVar("_Method", bound=Callable[..., Any])


def timed(phase: Phase) -> Callable[[_Method], _Method]:
    """Count a method's time towards `phase`. Its object must have a `stopwatch`."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def watched(self: Any, *arguments: Any) -> Any:
            with self.stopwatch.phase(phase):
                return method(self, *arguments)

        return cast(_Method, watched)

    return decorate


@dataclass
class Measurement:
    seconds: float = 0.0
    """This is filled in when the context of `Stopwatch.measuring` ends."""


class Stopwatch:
    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._device, self.clock = device, clock
        self._laps: Laps = deque()
        self._phase: Phase | None = None
        self._since: Any = None

    @contextmanager
    def phase(self, phase: Phase | None) -> Iterator[None]:
        """Count the time inside towards `phase` and not the enclosing phase. None is not timed."""
        enclosing = self._switch(phase)
        try:
            yield
        finally:
            self._switch(enclosing)

    def take(self) -> Laps:
        """Keep the times so far out of every reading, until they are put back."""
        laps, self._laps = self._laps, deque()
        return laps

    def put_back(self, laps: Laps) -> None:
        self._laps.extendleft(reversed(laps))

    def read(self, *, wait: bool = False) -> dict[str, float]:
        """Return each phase's seconds since the last reading.

        Without `wait`, work that a GPU has not finished yet is left for the next reading.
        """
        seconds = dict.fromkeys(get_args(Phase), 0.0)
        on_gpu = self._device.type == "cuda"
        if wait and on_gpu and self._laps:
            self._laps[-1][2].synchronize()
        while self._laps and (not on_gpu or self._laps[0][2].query()):
            phase, start, end = self._laps.popleft()
            seconds[phase] += start.elapsed_time(end) / 1000 if on_gpu else end - start
        return seconds

    def forget(self) -> None:
        """Drop the times since the last reading."""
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

    def _switch(self, phase: Phase | None) -> Phase | None:
        previous, now = self._phase, self._mark()
        if previous:
            self._laps.append((previous, self._since, now))
        self._phase, self._since = phase, now
        return previous

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return self.clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
