"""Turn the value of `--device` into a device, and a device into its `Hardware`."""

import re
from functools import cache

import torch

from eagle.backends.cpu.hardware import CpuHardware
from eagle.backends.cuda.hardware import CudaHardware
from eagle.backends.hardware import Hardware
from eagle.errors import require

_HARDWARE_BY_TYPE: dict[str, type[Hardware]] = {"cpu": CpuHardware, "cuda": CudaHardware}


@cache
def hardware_of(device: torch.device) -> Hardware:
    """Return the `Hardware` of a device. The device need not exist on this machine."""
    return _HARDWARE_BY_TYPE.get(device.type, Hardware)(device)


def parse_device(name: str) -> torch.device:
    """Return the device that a value of `--device` names, without checking that it exists."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name != "mps", "a Mac's GPU is not used; give --device cpu, which has compiled kernels")
    require(
        re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", name),
        f"--device must be auto, cpu, cuda or cuda:N, not {name!r}",
    )
    return torch.device(name)


def find_device(name: str, asked_by: str = "--device") -> torch.device:
    """Return the device called `name`. If it is missing, the error names the flag `asked_by`."""
    device = parse_device(name)
    count = hardware_of(device).device_count()
    index = 0 if device.index is None else device.index
    require(
        index < count,
        f"{asked_by} needs {device}, but torch {torch.__version__} finds {count} GPUs; "
        "ask for one of those, or use --device cpu",
    )
    return device


def device_flag(device: torch.device) -> str:
    """Return the value of `--device` for `device`. Any device but a CUDA GPU gives "cpu"."""
    return str(device) if device.type == "cuda" else "cpu"


def device_of_rank(name: str, local_rank: int) -> str:
    """Return the device of the process `local_rank`, in a run that was given `--device name`.

    Each process gets a different GPU, unless `name` means the CPU or a numbered GPU (`cuda:1`).
    """
    return f"cuda:{local_rank}" if _means_any_gpu(name) else name


def require_devices(name: str, count: int, asked_by: str) -> None:
    """Raise an error if `count` processes each need their own GPU, and the machine has fewer.

    `name` is the value of `--device`. The error names the flag `asked_by`, which set `count`.
    """
    if _means_any_gpu(name):
        last_gpu = device_of_rank(name, count - 1)
        find_device(last_gpu, asked_by)  # This raises if that GPU does not exist.


def gpu_count() -> int:
    """Return how many GPUs torch finds on this machine."""
    return torch.cuda.device_count()


def _means_any_gpu(name: str) -> bool:
    return name == "cuda" or (name == "auto" and torch.cuda.is_available())
