"""What the rest of the package may ask about a device."""

import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from eagle.errors import EagleError
from eagle.nn.ranges import TiledAttention

Clock = Callable[[], float]  # A clock returns the host's time in seconds.


class Timer:
    """Marks points in a device's work, and measures the time between two marks.

    This base class is for a synchronous device, such as a CPU, whose work is done when a call
    returns. A mark is then just the time on the host's clock.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def mark(self) -> Any:
        """Mark the end of the work that has been launched so far, without waiting for it."""
        return self._clock()

    def is_reached(self, mark: Any) -> bool:
        """Return whether the device has finished the work before `mark`."""
        return True  # A synchronous device, such as a CPU, never has unfinished work.

    def wait_for(self, mark: Any) -> None:
        """Wait until the device has finished the work before `mark`."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """Return the seconds between two marks that the device has reached."""
        return end - start


@dataclass(frozen=True)
class Hardware:
    """One device, with the facts and the operations that differ between kinds of device.

    This base class describes a device for which this package has no special code, such as torch's
    `meta`.
    """

    device: torch.device

    label: ClassVar[str] = "device"
    """What messages call this kind of device."""
    is_asynchronous: ClassVar[bool] = False
    """Whether calls only queue work, so that reading a result makes the host wait."""
    shares_host_cores: ClassVar[bool] = False
    """Whether the device computes on the host's cores, so that other processes slow it down."""
    has_own_memory: ClassVar[bool] = False
    """Whether the device's memory is separate from the host's memory."""
    prefers_small_tensors: ClassVar[bool] = False
    """Whether large work runs faster in pieces that are small enough for a processor's cache."""
    backs_memory_lazily: ClassVar[bool] = False
    """Whether reserved memory costs nothing until it is first written."""
    has_full_float32: ClassVar[bool] = True
    """Whether every kernel computes with all of float32's bits. A GPU's may use fewer."""
    trains_in_half_precision: ClassVar[bool] = False
    """Whether half precision suits training with DeepSpeed on this device.

    If not, float16 is replaced with float32, and "auto" in the config does not turn bfloat16 on.
    """
    runtime_bytes: ClassVar[float] = 0.75e9
    """The bytes that a process takes on this device before it holds any tensor."""
    cache_share: ClassVar[float] = 1 / 4
    """The share of `available_memory` that the KV cache takes by default."""
    self_check_nodes: ClassVar[int] = 5
    """The number of nodes in the tree on which fast kernels are checked against plain torch."""
    tiled_attention: ClassVar[TiledAttention] = TiledAttention(tile_size=512)
    """The plain attention for training, sized for this device."""

    @property
    def kind(self) -> str:
        """The device's type as an answer file records it, such as "cpu" or "cuda"."""
        return self.device.type

    @property
    def gpu_name(self) -> str | None:
        """The GPU's model as an answer file records it, or None if the device is not a GPU."""
        return None

    @property
    def machine_name(self) -> str:
        """The name under which this device's measured timings are saved for later runs."""
        return platform.node()

    @property
    def rng_devices(self) -> list[torch.device]:
        """The `devices` to give `torch.random.fork_rng`, so that it forks this device too."""
        return []

    def make_current(self) -> None:
        """Make this the current device of the calling thread. Other threads are not affected."""

    def device_count(self) -> int:
        """Return how many devices of this kind the machine has."""
        return 1

    def default_dtype(self, read_stored_dtype: Callable[[], torch.dtype]) -> torch.dtype:
        """Return the dtype for `--dtype auto`. `read_stored_dtype` gives the checkpoint's."""
        return read_stored_dtype()

    def has_native_bfloat16(self) -> bool:
        """Return whether the device has instructions for bfloat16, and need not emulate it."""
        return False

    def has_compute_capability(self, major: int, minor: int) -> bool:
        """Return whether the device is an NVIDIA GPU of at least this generation."""
        return False

    def available_memory(self) -> int:
        """Return the bytes that this process can still hope to use on the device."""
        raise EagleError(f"the memory of {self.device} is unknown; give --cache-tokens")

    def free_memory(self) -> int | None:
        """Return the bytes that no process uses, or None if the device shares the host's memory."""
        return None

    def peak_memory(self) -> int | None:
        """Return the peak bytes held by tensors, or None if the device does not track that."""
        return None

    def synchronize(self) -> None:
        """Wait until the device has finished all the work that has been launched."""

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for the work launched so far, but not for later work."""
        return _do_nothing

    def new_timer(self, clock: Clock = time.perf_counter) -> Timer:
        """Return a timer for this device's work. An asynchronous device ignores `clock`."""
        return Timer(clock)

    def profile(self, work: Callable[[], object]) -> list[tuple[float, int, str]]:
        """Run `work`, and return (total microseconds, number of launches, name) for each kernel.

        This default is for a CPU, where torch's operators stand in for kernels. A GPU's subclass
        overrides it.
        """
        from torch._C._autograd import DeviceType
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            work()
        return [
            (event.self_cpu_time_total, event.count, event.key)
            for event in profiler.key_averages()
            if event.device_type == DeviceType.CPU
        ]


def _do_nothing() -> None:
    pass
