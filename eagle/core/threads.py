"""Choose how many threads to compute with, on a machine that has a quota or other work.

Threads that share a core wait for each other at every operator, so one too many is far slower than
one too few.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_WINDOW = 0.25  # The other processes' load is measured over at least this many seconds.
_STALE = 5.0  # A longer window says little about the present.


def quota() -> float:
    """Return the cores' worth of time that this process's control groups allow."""
    groups, found = [_CGROUPS], [math.inf]
    with suppress(OSError):
        own = Path(_MEMBERSHIP.read_text().splitlines()[-1].rpartition(":")[2].lstrip("/"))
        groups += [_CGROUPS / each for each in (own, *own.parents)]
    files = [[group / "cpu.max"] for group in groups]
    files += [[_CGROUPS / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")]]
    for paths in files:
        with suppress(OSError, ValueError):  # Without a limit, the first word is "max" or -1.
            allowed, period = map(int, " ".join(path.read_text() for path in paths).split())
            found += [allowed / period] * (allowed > 0)
    return min(found)


class Cores:
    def __init__(self, threads: int | None) -> None:
        """A number that the user has chosen is kept, whatever else runs."""
        self._is_fixed = bool(threads or os.environ.get("OMP_NUM_THREADS"))
        if threads or not (self._is_fixed or (cores := quota()) >= torch.get_num_threads()):
            torch.set_num_threads(threads or max(1, int(cores)))
        self._threads, self._free, self._last = threads, math.inf, (-math.inf, 0.0)

    @contextmanager
    def share(self) -> Iterator[None]:
        """Use no more threads inside than there are cores that no other process is using."""
        usual = torch.get_num_threads()
        wanted = self._threads or (usual if self._is_fixed or usual == 1 else self._fitting(usual))
        if wanted != usual:
            torch.set_num_threads(wanted)
        try:
            yield
        finally:
            if wanted != usual:
                torch.set_num_threads(usual)

    def _fitting(self, most: int) -> int:
        if (now := time.monotonic()) - self._last[0] >= _WINDOW:
            cores, busy = _others_seconds()
            if now - self._last[0] < _STALE:
                self._free = cores - (busy - self._last[1]) / (now - self._last[0])
            self._last = now, busy
        return most if self._free >= most else max(1, round(self._free))


def _others_seconds() -> tuple[int, float]:
    """Return this process's cores, and the seconds for which other processes have used them."""
    import psutil

    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    own = [each for number, each in enumerate(times) if number in allowed]
    # Niced work gives way, so it does not count.
    return len(own), sum(each.user + each.system for each in own) - time.process_time()
