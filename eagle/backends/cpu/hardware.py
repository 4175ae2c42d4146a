"""The host's processor as a device."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from eagle.backends.hardware import Hardware
from eagle.nn.ranges import attend_in_tiles

# A container's memory limit is in the first file under cgroups v2, and in the second under v1.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CpuHardware(Hardware):
    """A CPU, which shares its cores and its memory with the host's other processes."""

    label = "CPU"
    shares_host_cores = True
    prefers_small_tensors = True  # Large tensors are best processed in parts that fit its cache.
    backs_memory_lazily = True
    tiled_attention = attend_in_tiles

    def default_dtype(self, read_stored_dtype: Callable[[], torch.dtype]) -> torch.dtype:
        return torch.float32

    def has_native_bfloat16(self) -> bool:
        return bool(torch.cpu._is_avx512_bf16_supported())

    def available_memory(self) -> int:
        """Return all of the machine's memory, or its container's limit if that is lower."""
        import psutil

        limits = [int(psutil.virtual_memory().total)]
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):  # Without a limit, the file holds the word "max".
                limits.append(int(Path(path).read_text()))
        return min(limits)
