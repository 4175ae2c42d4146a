"""Measure how long the target takes to verify a tree of n nodes.

The curve of that time against n is measured on the live batch, once for each *class* of workloads
(similar batch size, context length and sampling), and is kept on disk. A machine's load changes
both the speed of its memory, which sets the time of a plain step, and the speed of its arithmetic,
which sets the time of each further node. So two numbers make the curve follow the live rounds:

    seconds(n) = slowdown * (measured seconds(n) + extra seconds per node * n)
"""

import hashlib
import json
import logging
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import numpy as np

from eagle.core.policy import Workload
from eagle.utils.files import atomic

FORMAT_VERSION = 1

# Trees with these numbers of drafted nodes are timed, and the others are interpolated.
SIZES = (0, 1, 2, 3, 4, 5, 7, 9, 11, 15, 23, 31, 47, 63)
MIN_SECONDS = 1e-9  # A measured time of 0 is raised to this, to avoid dividing by zero.

# Measuring stops at the first size that is over this many times slower than a plain step.
_MAX_SLOWDOWN = 3.0
_REPEATS = 3  # Each size is timed this often, and its shortest time counts.
# A stored curve is measured again if a plain step is now this many times slower or faster.
_STALE_FACTOR = 1.5
# It is also measured again if a tree's stored cost in steps is this many times its present cost.
# The tree for that check is the smallest whose stored cost is at least `_CHECKED_STEPS` steps.
_TOO_STEEP_FACTOR = 1.2
_CHECKED_STEPS = 1.4
_MAX_STORED_SECONDS = 1e6  # A stored time above this means that the file is damaged.
_DRIFT_RATE = 0.1  # Each live round corrects this share of the curve's relative error.
# The slope is corrected more slowly, because a round's time says less about it.
_SLOPE_DRIFT_RATE = 0.02
# Contexts shorter than this share one class. Above it, each fourfold length starts a new class.
_SHORT_CONTEXT = 512

# A class of workloads is a bucket of rows, a bucket of context lengths, and whether it samples.
CostClass = tuple[int, int, bool]


def cost_class(workload: Workload) -> CostClass:
    """Return a key that is equal for workloads of about the same cost."""
    # The buckets of rows are 1, 2, 3 to 4, 5 to 8, and so on.
    row_bucket = (workload.rows - 1).bit_length()
    # The buckets of context are under 512 tokens, under 2,048, under 8,192, and so on.
    doublings = (workload.context // _SHORT_CONTEXT).bit_length()
    context_bucket = (doublings + 1) // 2
    return row_bucket, context_bucket, workload.sampled


class CostCurve:
    """The time to verify each number of drafted nodes, for one class of workloads."""

    def __init__(self, measured: list[float]) -> None:
        """Interpolate `measured`, which holds the seconds for each of the first few `SIZES`."""
        sizes = SIZES[: len(measured)]
        self._seconds: list[float] = np.interp(range(sizes[-1] + 1), sizes, measured).tolist()
        # The shortest time is normally that for 0 nodes. If a tree was measured as faster than
        # that, the time for 0 nodes was too high because of noise.
        self._plain_step_seconds = min(self._seconds)
        self._slowdown = 1.0  # Live rounds take this many times as long as the measured ones did.
        self._extra_seconds_per_node = 0.0
        self._usual_nodes: float | None = None  # This is a moving average of the trees' sizes.

    @property
    def step_seconds(self) -> float:
        """The current time of a plain decoding step."""
        return self._slowdown * self._plain_step_seconds

    def steps(self) -> list[float]:
        """Return the cost, in plain steps, of verifying 0, 1, 2 and more nodes.

        The dips that noise leaves in the measurements are filled in, so the list never decreases.
        """
        tree_seconds = [self._seconds_for(nodes) for nodes in range(1, len(self._seconds))]
        running_max = accumulate([self._plain_step_seconds, *tree_seconds], max)
        return [seconds / self._plain_step_seconds for seconds in running_max]

    def observe(self, nodes: int, seconds: float) -> None:
        """Move the curve a little towards a round that took `seconds` to verify `nodes`."""
        unscaled_seconds = self._seconds_for(nodes)
        # The ratio is clipped, so that one stall of the machine changes little.
        ratio = min(max(seconds / (self._slowdown * unscaled_seconds), 0.5), 1.5)
        self._slowdown *= 1 + _DRIFT_RATE * (ratio - 1)

        if self._usual_nodes is None:
            self._usual_nodes = nodes
        # The slowdown fits the curve to the usual size of tree. So if larger trees take longer than
        # predicted, or smaller trees take less, the curve is too flat.
        further_nodes = nodes - self._usual_nodes
        error_per_node = (ratio - 1) * unscaled_seconds * further_nodes / (1 + further_nodes**2)
        self._extra_seconds_per_node += _SLOPE_DRIFT_RATE * error_per_node
        self._usual_nodes += _DRIFT_RATE * further_nodes

    def _seconds_for(self, nodes: int) -> float:
        """Return the time to verify `nodes` with the corrected slope, before the slowdown."""
        corrected = self._seconds[nodes] + self._extra_seconds_per_node * nodes
        return max(corrected, self._plain_step_seconds)


class Costs:
    """The cost curves of one target, with one curve for each class of workloads.

    `setting` is a text that identifies the target and its hardware. The curves are stored in
    `folder`, or only in memory if that is None.
    """

    def __init__(self, setting: str, folder: Path | None) -> None:
        self._setting = setting
        self._folder = folder
        self._curves: dict[CostClass, CostCurve] = {}

    def curve(self, workload: Workload) -> CostCurve:
        """Return the curve for `workload`. The first call for a class may take a few seconds."""
        workload_class = cost_class(workload)
        if workload_class not in self._curves:
            seconds = _load_or_measure(self._path_of(workload_class), workload.time_verifying)
            self._curves[workload_class] = CostCurve(seconds)
        return self._curves[workload_class]

    def forget(self) -> None:
        """Measure every curve again at its next use, because the target's speed has changed."""
        self._curves = {}
        self._folder = None  # The stored curves describe the target as it was loaded.

    def _path_of(self, workload_class: CostClass) -> Path | None:
        if self._folder is None:
            return None
        key = repr((self._setting, workload_class))
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self._folder / f"{digest[:24]}.json"


def _load_or_measure(path: Path | None, time_verifying: Callable[[int], float]) -> list[float]:
    """Return the seconds to verify each of the first few `SIZES`.

    The times stored in `path` are used if `_still_holds` finds them right. Otherwise they are
    measured again and stored.
    """

    def time_size(nodes: int) -> float:
        return max(time_verifying(nodes), MIN_SECONDS)

    stored = None if path is None else _read(path)
    if stored is not None and _still_holds(stored, time_size):
        return stored

    measured = _measure(time_size)
    if path is not None:
        _write(path, measured)
    return measured


def _still_holds(stored: list[float], time_size: Callable[[int], float]) -> bool:
    """Say whether a plain step and one tree still take about as long as `stored` says.

    A curve that was measured while the machine was busy is too steep. Without the check of a tree,
    it would keep the trees of all later runs too small.
    """
    stored_steps = [seconds / stored[0] for seconds in stored]
    costly = [index for index, steps in enumerate(stored_steps) if steps >= _CHECKED_STEPS]
    index = costly[0] if costly else len(stored) - 1

    timings = [(time_size(SIZES[index]), time_size(0)) for _ in range(_REPEATS)]
    tree_seconds, plain_step_seconds = map(min, zip(*timings, strict=True))
    is_stale = not 1 / _STALE_FACTOR < plain_step_seconds / stored[0] < _STALE_FACTOR
    is_too_steep = stored_steps[index] > _TOO_STEEP_FACTOR * tree_seconds / plain_step_seconds
    return not (is_stale or is_too_steep)


def _measure(time_size: Callable[[int], float]) -> list[float]:
    """Return the seconds for each of the `SIZES`, up to and including the first too slow one."""
    plain_step_seconds = min(time_size(0) for _ in range(_REPEATS))  # `SIZES[0]` is 0 too.
    max_seconds = _MAX_SLOWDOWN * plain_step_seconds
    measured = [plain_step_seconds]
    for nodes in SIZES[1:]:
        seconds = time_size(nodes)
        measured.append(seconds)
        # A slow size is timed a second time, so that one stall does not cut the curve short.
        if seconds > max_seconds and time_size(nodes) > max_seconds:
            break

    # Each repeat times every size once, so that a brief slowdown cannot spoil all of the timings of
    # one size.
    for _ in range(_REPEATS - 1):
        for index in range(len(measured)):
            measured[index] = min(measured[index], time_size(SIZES[index]))
    return measured


def _read(path: Path) -> list[float] | None:
    """Return the stored seconds, or None if the file is missing, damaged or of another format."""
    try:
        stored = json.loads(path.read_bytes())
        format_version = stored["format_version"]
        seconds = [float(value) for value in stored["seconds"]]
    except (OSError, ValueError, TypeError, LookupError, RecursionError):
        return None

    is_usable = (
        format_version == FORMAT_VERSION
        and 2 <= len(seconds) <= len(SIZES)
        and all(0 < value < _MAX_STORED_SECONDS for value in seconds)
    )
    return seconds if is_usable else None


def _write(path: Path, seconds: list[float]) -> None:
    """Store the measured seconds. A failure only warns, since they can be measured again."""
    text = json.dumps({"format_version": FORMAT_VERSION, "seconds": seconds})
    try:
        with atomic(path) as scratch:
            scratch.write_text(text)
    except OSError as error:
        logging.getLogger(__name__).warning("cannot keep the measured costs: %s", error)
