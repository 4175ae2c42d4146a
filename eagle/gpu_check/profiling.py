"""Time work by the host's clock, and by kernel."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_KERNELS = 40  # A profile lists this many of the most costly kernels.


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        torch.ones((), device=device).item()  # This waits for the device.
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def by_kernel(work: Callable[[], object], repeats: int, device: torch.device) -> dict[str, Any]:
    """Return each kernel's launches and milliseconds in one repeat. A CPU lists its operators."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as taken:
        seconds_of(lambda: [work() for _ in range(repeats)], device)
    found = [
        (each.self_device_time_total if on_gpu else each.self_cpu_time_total, each.count, each.key)
        for each in taken.key_averages()
        if each.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    kernels = [
        {"name": name[:160], "launches": count / repeats, "ms": round(time / repeats / 1000, 4)}
        for time, count, name in sorted(found, reverse=True)[:_KERNELS]
    ]
    total, launches = (sum(each[n] for each in found) / repeats for n in (0, 1))
    return {"kernel_ms": round(total / 1000, 3), "launches": launches, "kernels": kernels}
