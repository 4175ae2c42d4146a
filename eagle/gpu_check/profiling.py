"""Time some work as a whole by the host's clock, or kernel by kernel with torch's profiler."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eagle.backends.devices import hardware_of

_MAX_LISTED_KERNELS = 40
_MAX_NAME_LENGTH = 160  # A templated kernel's name can fill a page.


class _KernelTotal(NamedTuple):
    """What one kernel cost over all repeats of the work."""

    microseconds: float
    launches: int
    name: str


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the mean seconds of one call of `work`, including what it queues on `device`."""
    _wait_for(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    _wait_for(device)
    return (time.perf_counter() - started) / repeats


def _wait_for(device: torch.device) -> None:
    """Wait until `device` has finished its queued work, by reading a number from it."""
    torch.ones((), device=device).item()


def profile_by_kernel(
    work: Callable[[], object], repeats: int, device: torch.device
) -> dict[str, Any]:
    """Return the kernel launches and milliseconds of one call of `work`, in total and by kernel.

    Only the costliest kernels are listed. On a CPU, torch's operators stand in for kernels.
    """
    totals = _profile(work, repeats, device)
    costliest = sorted(totals, reverse=True)[:_MAX_LISTED_KERNELS]
    kernels = [
        {
            "name": kernel.name[:_MAX_NAME_LENGTH],
            "launches": kernel.launches / repeats,
            "ms": round(kernel.microseconds / repeats / 1000, 4),
        }
        for kernel in costliest
    ]

    microseconds = sum(kernel.microseconds for kernel in totals) / repeats
    launches = sum(kernel.launches for kernel in totals) / repeats
    return {"kernel_ms": round(microseconds / 1000, 3), "launches": launches, "kernels": kernels}


def _profile(work: Callable[[], object], repeats: int, device: torch.device) -> list[_KernelTotal]:
    kernels = hardware_of(device).profile(lambda: seconds_of(work, device, repeats))
    return [_KernelTotal._make(kernel) for kernel in kernels]
