"""The cost of verifying n nodes. It is measured once, kept on disk, and scaled while running."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from eagle.core.policy import Workload
from eagle.utils.files import atomic

FORMAT_VERSION = 1
SIZES = (0, 1, 2, 3, 4, 5, 7, 9, 11, 15, 23, 31, 47, 63)  # The numbers of drafted nodes to time.
_MAX_STEPS = 3.0  # No tree that costs more plain steps than this is measured or used.
_REPEATS = 3
_STALE = 1.5  # A cached curve is measured again if a plain step has changed by this factor.
_DRIFT = 0.1  # This sets how fast the whole curve follows the live timings.
_SHORT_CONTEXT = 512  # Above this, each factor of four in the context has a curve of its own.


class CostCurve:
    def __init__(self, measured: list[float]) -> None:
        """`measured` holds the seconds for each of the first few `SIZES`."""
        sizes = SIZES[: len(measured)]
        self._seconds: list[float] = np.interp(range(sizes[-1] + 1), sizes, measured).tolist()
        self._speed = 1.0  # This factor follows the machine's current speed.

    @property
    def step_seconds(self) -> float:
        return self._speed * min(self._seconds)  # No tree costs less than a plain step.

    def steps(self) -> list[float]:
        """Return the cost in plain steps of each number of nodes. The list never decreases."""
        step = min(self._seconds)
        return [each / step for each in accumulate([step, *self._seconds[1:]], max)]

    def observe(self, nodes: int, seconds: float) -> None:
        # The error is clipped, so that one stall of the machine changes little.
        error = min(max(seconds / (self._speed * self._seconds[nodes]), 0.5), 1.5) - 1
        self._speed *= 1 + _DRIFT * error


class Costs:
    """Holds a curve for each class of workload. `setting` names the target and its hardware."""

    def __init__(self, setting: str, folder: Path | None) -> None:
        self._setting, self._folder = setting, folder
        self._curves: dict[tuple[int, int, bool], CostCurve] = {}

    def curve(self, workload: Workload) -> CostCurve:
        kind = cost_class(workload)
        if kind not in self._curves:
            name = hashlib.sha256(repr((self._setting, kind)).encode()).hexdigest()[:24]
            path = self._folder and self._folder / f"{name}.json"
            self._curves[kind] = CostCurve(_cached_or_measured(path, workload.time_verifying))
        return self._curves[kind]


def cost_class(workload: Workload) -> tuple[int, int, bool]:
    """Return a key that is equal for workloads of about the same cost."""
    context = ((workload.context // _SHORT_CONTEXT).bit_length() + 1) // 2
    return (workload.rows - 1).bit_length(), context, workload.sampled


def _cached_or_measured(path: Path | None, time_verifying: Callable[[int], float]) -> list[float]:
    def timed(nodes: int) -> float:
        return max(time_verifying(nodes), 1e-9)

    measured = [min(timed(0) for _ in range(_REPEATS))]
    cached = _read(path) if path else None
    if cached and 1 / _STALE < measured[0] / cached[0] < _STALE:
        return cached
    for nodes in SIZES[1:]:
        measured.append(timed(nodes))
        if measured[-1] > _MAX_STEPS * measured[0] and timed(nodes) > _MAX_STEPS * measured[0]:
            break
    for _ in range(_REPEATS - 1):  # The sizes take turns, so that a slow moment spoils none.
        measured = [min(old, timed(nodes)) for old, nodes in zip(measured, SIZES, strict=False)]
    try:
        if path:
            with atomic(path) as scratch:
                scratch.write_text(
                    json.dumps({"format_version": FORMAT_VERSION, "seconds": measured})
                )
    except OSError as error:
        logging.getLogger(__name__).warning("cannot keep the measured costs: %s", error)
    return measured


def _read(path: Path) -> list[float] | None:
    """Return None if anything is wrong with the file, so that the costs are measured again."""
    with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        stored = json.loads(path.read_bytes())
        seconds = [float(each) for each in stored["seconds"]]
        sound = 1 < len(seconds) <= len(SIZES) and all(0 < each < 1e6 for each in seconds)
        return seconds if sound and stored["format_version"] == FORMAT_VERSION else None
    return None
