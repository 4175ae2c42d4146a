"""Choose the back end. Outside the back ends' own folders, only this module names their classes."""

from importlib.util import find_spec

import torch

from eagle.backends.cpu.backend import CpuBackend
from eagle.backends.cuda.backend import CudaBackend
from eagle.backends.cuda.flash import has_flash, load_flash
from eagle.backends.devices import hardware_of
from eagle.backends.interface import Backend
from eagle.backends.logit_errors import HALF_TYPES
from eagle.backends.reference.backend import ReferenceBackend
from eagle.errors import require
from eagle.options import TargetOptions


def choose_backend(
    options: TargetOptions, device: torch.device, dtype: torch.dtype, *, is_tuned: bool
) -> Backend:
    """Return the back end that `options` ask for, for a target in `dtype` on `device`.

    `is_tuned` says whether the target's attention and layers may be replaced by faster kernels.
    """
    hardware = hardware_of(device)
    if options.kernels == "plain":
        return ReferenceBackend(hardware)

    uses_gpu_kernels = device.type == "cuda" and is_tuned and not options.device_map
    suits_flash = uses_gpu_kernels and dtype in HALF_TYPES
    if options.attention == "flash":
        require(
            suits_flash, "--attention flash needs one GPU, a causal model, and float16 or bfloat16"
        )
        load_flash()  # This raises an error that says how to install it.
    if device.type == "cpu":
        return CpuBackend(hardware, torch_compile=options.compile)

    triton = uses_gpu_kernels and dtype != torch.float64 and _has_triton()
    return CudaBackend(
        hardware,
        torch_compile=options.compile,
        graphs=uses_gpu_kernels and options.graphs,
        flash=suits_flash and options.attention != "torch" and has_flash(),
        triton=triton,
        triton_attention=triton and options.attention == "auto",
        flex=options.attention != "torch",
    )


def default_backend(device: torch.device, *, plain: bool = False) -> Backend:
    """Return the usual back end of a device, for a caller that has no `TargetOptions`.

    With `plain`, return the reference back end, which runs in plain torch.

    flash-attn is left out, because it is an optional package.
    """
    hardware = hardware_of(device)
    if plain or device.type not in ("cpu", "cuda"):
        return ReferenceBackend(hardware)
    if device.type == "cpu":
        return CpuBackend(hardware)
    triton = _has_triton()
    return CudaBackend(hardware, graphs=True, triton=triton, triton_attention=triton, flex=True)


def backend_for_drafter(backend: Backend, device: torch.device) -> Backend:
    """Return the back end for a drafter on `device`, whose target runs on `backend`.

    The two are the same, unless a device map has put the target on another kind of device.
    """
    if device.type == backend.hardware.kind:
        return backend
    return default_backend(device, plain=backend.is_plain)


def has_flash_attention() -> bool:
    """Return whether a usable flash-attn is installed, so that `--attention flash` can work."""
    return has_flash()


def _has_triton() -> bool:
    return find_spec("triton") is not None
