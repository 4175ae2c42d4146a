"""The `Hardware` and the `Timer` of an NVIDIA GPU."""

import time
from collections.abc import Callable
from typing import Any

import torch

from eagle.backends.hardware import Clock, Hardware, Timer
from eagle.nn.ranges import TiledAttention


class CudaTimer(Timer):
    """Times a GPU's work with CUDA events, because the GPU runs behind the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def is_reached(self, mark: Any) -> bool:
        return mark.query()

    def wait_for(self, mark: Any) -> None:
        mark.synchronize()

    def seconds_between(self, start: Any, end: Any) -> float:
        milliseconds = start.elapsed_time(end)
        return milliseconds / 1000


class CudaHardware(Hardware):
    """A GPU, which has its own memory and works through a queue that the host fills."""

    label = "GPU"
    is_asynchronous = True
    has_own_memory = True
    has_full_float32 = False  # Some kernels round float32 numbers to fewer bits, as TF32 does.
    trains_in_half_precision = True
    runtime_bytes = 1e9  # Most of this is CUDA's context.
    # The KV cache takes only this share of the memory. While the cache grows, its old and new
    # tensors both exist, and a forward pass needs memory too.
    cache_share = 1 / 3
    # The self-check uses a tree this large so that Triton's attention runs with its largest tiles.
    # Those need more memory than some GPUs have, and the check must find that out.
    self_check_nodes = 64
    tiled_attention = TiledAttention(tile_size=512, repeats_kv_heads=True)

    @property
    def gpu_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @property
    def machine_name(self) -> str:
        return self.gpu_name

    @property
    def rng_devices(self) -> list[torch.device]:
        return [self.device]

    def make_current(self) -> None:
        torch.cuda.set_device(0 if self.device.index is None else self.device.index)

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def has_native_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def has_compute_capability(self, major: int, minor: int) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (major, minor)

    def available_memory(self) -> int:
        """Return the GPU's free memory, together with what torch has reserved but does not use."""
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return self.free_memory() + unused

    def free_memory(self) -> int:
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return free_bytes

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def fence(self) -> Callable[[], None]:
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def new_timer(self, clock: Clock = time.perf_counter) -> Timer:
        return CudaTimer(self.device)

    def profile(self, work: Callable[[], object]) -> list[tuple[float, int, str]]:
        from torch._C._autograd import DeviceType
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            work()
            self.synchronize()
        return [
            (event.self_device_time_total, event.count, event.key)
            for event in profiler.key_averages()
            if event.device_type == DeviceType.CUDA
        ]
