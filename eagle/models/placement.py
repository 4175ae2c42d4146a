"""Where a model's weights lie, in which type, and which back end runs them.

A back end may *pack* weights into the layout that its kernels read, and may *fuse* a forward pass
into one compiled program.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle.backends.choice import backend_for_drafter, choose_backend, default_backend
from eagle.backends.devices import find_device, hardware_of
from eagle.backends.hardware import Hardware
from eagle.backends.interface import Backend
from eagle.errors import require
from eagle.nn.linear import PackedLinear
from eagle.options import CacheDType, Precision, TargetOptions


@dataclass(frozen=True)
class Placement:
    """How one model is loaded. A target and its drafters share a back end, but not a precision."""

    device: torch.device
    """The device of the weights. Under a `device_map`, it is the device that was asked for."""
    dtype: torch.dtype
    """The type in which the model computes."""
    backend: Backend
    """The back end that packs and runs the model."""
    device_map: str | None = None
    """The value of `--device-map`, which spreads a transformers model over devices."""
    precision: Precision = "none"
    """What the weights of the linear layers are quantized to as they load."""
    cache_flag: CacheDType = "auto"
    """The value of `--cache-dtype`. It is "auto" whenever that would choose the same type."""

    @staticmethod
    def on(device: torch.device, dtype: torch.dtype, *, plain: bool = False) -> "Placement":
        """Return a placement with the device's usual back end, or with the `plain` one."""
        return Placement(device, dtype, default_backend(device, plain=plain))

    @property
    def hardware(self) -> Hardware:
        """The `Hardware` that describes `device`, such as its memory and how to wait for it."""
        return hardware_of(self.device)

    @property
    def dtype_name(self) -> str:
        """The type as `--dtype` spells it."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_quantized(self) -> bool:
        return self.precision != "none"

    @property
    def cache_dtype(self) -> torch.dtype:
        """The type in which the model's cache holds keys and values."""
        if self.cache_flag == "auto":
            return torch.bfloat16 if self.is_quantized else self.dtype
        return getattr(torch, self.cache_flag)

    @property
    def wants_to_fuse(self) -> bool:
        """Whether the back end would fuse this model, provided that its compiler works here."""
        return not self.device_map and self.backend.wants_to_fuse(self.dtype)

    @property
    def can_fuse(self) -> bool:
        """Whether the layers can be packed, and a forward pass compiled into one program."""
        return not self.device_map and self.backend.can_fuse(self.dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None, *, keeps_int8: bool = False
    ) -> PackedLinear:
        """Return a packed linear layer. With `keeps_int8`, it is int8 even in an int4 model."""
        precision: Precision = "int8" if keeps_int8 and self.is_quantized else self.precision
        return self.backend.pack_linear(weight, bias, self.dtype, precision)

    def quantizing_obstacle(self, *, is_tuned: bool = True) -> str | None:
        """Return why a model with this placement cannot be quantized, or None if it can.

        The reason continues a sentence that starts with a flag, as in "--quantize int8 needs
        numba". `is_tuned` says whether the model can run on a back end's optimized kernels. Only
        causal language models can.

        The CPU's quantized kernels are compiled together with its kernels for a fused forward pass.
        So quantizing has all the requirements of fusing.
        """
        if self.hardware.kind != "cpu":
            return "runs only on a CPU; add --device cpu, or load a quantized checkpoint"
        return self.cpu_kernels_obstacle(is_tuned=is_tuned)

    def cpu_kernels_obstacle(self, *, is_tuned: bool) -> str | None:
        """Return why the CPU's compiled kernels cannot run this model, or None if they can.

        The reason has the same form as that of `quantizing_obstacle`.
        """
        if self.hardware.kind != "cpu":
            return "runs only on a CPU"
        if not is_tuned or self.device_map:
            return "needs a causal language model, and no --device-map"
        if not self.wants_to_fuse:
            return "needs --dtype float32 and --kernels auto"
        if not self.can_fuse:
            return "needs numba, which does not work here"
        return None

    def for_drafter(self, device: torch.device) -> "Placement":
        """Return the placement of an unquantized model that lies wholly on `device`."""
        # This returns `self.backend`, unless that back end is for another kind of device.
        backend = backend_for_drafter(self.backend, device)
        return Placement(device, self.dtype, backend)


def place(
    options: TargetOptions, read_stored_dtype: Callable[[], torch.dtype], *, is_tuned: bool
) -> Placement:
    """Return the placement that `options` ask for, or raise an error if it is impossible.

    `read_stored_dtype` returns the checkpoint's dtype. It is called only for `--dtype auto`.
    `is_tuned` says whether the model can run on a back end's optimized kernels.
    """
    device = find_device(options.device)
    hardware = hardware_of(device)
    if device.index is not None:
        hardware.make_current()  # Otherwise every process would also take memory on GPU 0.

    if options.dtype == "auto":
        dtype = hardware.default_dtype(read_stored_dtype)
    else:
        dtype = getattr(torch, options.dtype)
    backend = choose_backend(options, device, dtype, is_tuned=is_tuned)
    placement = Placement(device, dtype, backend, options.device_map, options.quantize)

    if placement.is_quantized:
        obstacle = placement.quantizing_obstacle(is_tuned=is_tuned)
        require(obstacle is None, f"--quantize {options.quantize} {obstacle}")

    with_cache_flag = replace(placement, cache_flag=options.cache_dtype)
    if with_cache_flag.cache_dtype == placement.cache_dtype:
        return placement
    # Only the CPU's compiled attention reads a cache of another type than the model's.
    obstacle = placement.cpu_kernels_obstacle(is_tuned=is_tuned)
    require(obstacle is None, f"--cache-dtype {options.cache_dtype} {obstacle}")
    return with_cache_flag
