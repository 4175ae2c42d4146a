"""Choose how many CPU threads to compute with, given a container's quota and the machine's load.

Threads that share a core wait for each other at every operator. One thread too many is therefore
far slower than one too few.
"""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The load of other processes is measured only over an interval between these two bounds. A shorter
# interval is too noisy, and a longer one says little about the present.
_MIN_INTERVAL_SECONDS = 0.25
_MAX_INTERVAL_SECONDS = 5.0


def quota() -> float:
    """Return how many cores' worth of CPU time Linux's control groups allow this process."""
    groups = [_CGROUPS]
    with suppress(OSError):
        # The file's last line has the form "0::/path/of/the/group".
        membership = _MEMBERSHIP.read_text().splitlines()[-1]
        group = Path(membership.rpartition(":")[2].lstrip("/"))
        groups += [_CGROUPS / path for path in (group, *group.parents)]

    # Version 2 of control groups has one file for each group, and version 1 has two files.
    quotas = [_quota_in([group / "cpu.max"]) for group in groups]
    version_1 = _CGROUPS / "cpu"
    quotas.append(_quota_in([version_1 / "cpu.cfs_quota_us", version_1 / "cpu.cfs_period_us"]))
    return min(quotas)


def _quota_in(files: Sequence[Path]) -> float:
    """Read a control group's allowed CPU time and its period from `files`, and divide them.

    The result is a number of cores. It is infinite if the group has no quota.
    """
    try:
        words = " ".join(file.read_text() for file in files).split()
        allowed, period = map(int, words)
    except (OSError, ValueError):
        return math.inf  # The files do not exist, or give the allowed time as "max".
    return allowed / period if allowed > 0 else math.inf


class Cores:
    """Sets torch's number of threads, and lowers it while other processes keep cores busy."""

    def __init__(self, threads: int | None) -> None:
        """A count that the user gave, in `threads` or OMP_NUM_THREADS, is never lowered."""
        self._requested_threads = threads
        self._is_fixed = bool(threads or os.environ.get("OMP_NUM_THREADS"))
        self._free_cores = math.inf
        self._last_time = -math.inf
        self._last_busy_seconds = 0.0

        if threads:
            torch.set_num_threads(threads)
        elif not self._is_fixed:
            allowed_cores = quota()
            if allowed_cores < torch.get_num_threads():
                torch.set_num_threads(max(1, int(allowed_cores)))

    def ignore_other_processes(self) -> None:
        """Keep the present number of threads from now on, however busy the cores are.

        A benchmark needs this if it takes turns with an engine in another process. Each turn would
        otherwise start with fewer threads, because the cores were busy just before it.
        """
        self._is_fixed = True

    @contextmanager
    def share(self) -> Iterator[None]:
        """Within this context, use no more threads than there are free cores.

        A count that the user gave, to the constructor or in OMP_NUM_THREADS, is used however busy
        the cores are.
        """
        usual_threads = torch.get_num_threads()
        if self._requested_threads:
            threads = self._requested_threads
        elif self._is_fixed or usual_threads == 1:
            threads = usual_threads
        else:
            threads = self._count_free_cores(usual_threads)

        if threads != usual_threads:
            torch.set_num_threads(threads)
        try:
            yield
        finally:
            if threads != usual_threads:
                torch.set_num_threads(usual_threads)

    def _count_free_cores(self, max_threads: int) -> int:
        """Return the number of cores that other processes leave free, from 1 to `max_threads`.

        The load is measured since the previous sample. The previous result is kept if that interval
        is so short that it is noisy, or so long that it says little about the present.
        """
        now = time.monotonic()
        interval = now - self._last_time
        if interval >= _MIN_INTERVAL_SECONDS:
            usable_cores, others_busy_seconds = _usable_cores_and_others_busy_seconds()
            if interval < _MAX_INTERVAL_SECONDS:
                busy_cores = (others_busy_seconds - self._last_busy_seconds) / interval
                self._free_cores = usable_cores - busy_cores
            self._last_time = now
            self._last_busy_seconds = others_busy_seconds

        if self._free_cores >= max_threads:
            return max_threads
        return max(1, round(self._free_cores))


def _usable_cores_and_others_busy_seconds() -> tuple[int, float]:
    """Return how many cores this process may use, and other processes' CPU seconds on them."""
    import psutil

    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    allowed_times = [core for number, core in enumerate(times) if number in allowed]
    # The time of low-priority processes is left out, because they give way to this process.
    busy_seconds = sum(core.user + core.system for core in allowed_times)
    return len(allowed_times), busy_seconds - time.process_time()
