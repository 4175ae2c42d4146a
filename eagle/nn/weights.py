"""Move weights between modules and checkpoints. A fused projection is stored as its parts."""

import ctypes
import platform
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from eagle.backends.cpu.experts import PackedExperts, can_pack
from eagle.errors import EagleError, require, some_of
from eagle.nn.linear import (
    CPU_KERNELS,
    FusedLinear,
    PackedLinear,
    can_quantize,
    frozen_linear,
    quantized_linear,
)
from eagle.nn.stack import LayerStack
from eagle.options import Precision

Shapes = dict[str, tuple[int, ...]]
_LARGE = 2**20  # Freed memory is released after packing a layer with more weights than this.


class NarrowEmbedding(nn.Embedding):
    """Its caller widens the vectors that it returns, so it stays in the checkpoint's own type."""


@dataclass(frozen=True)
class Placement:
    """Where a model runs, and the fast paths that it may use. With no `kernels`, it uses none."""

    device: torch.device
    dtype: torch.dtype
    kernels: tuple[str, ...] = CPU_KERNELS
    # This spreads a transformers model over devices. `device` then holds its embeddings.
    device_map: str | None = None
    precision: Precision = "none"  # What the weights of linear layers are quantized to.
    # The rest are a GPU's fast paths, and torch.compile.
    graphs: bool = False
    flash: bool = False
    compile: bool = False
    triton: bool = False
    triton_attention: bool = False

    @property
    def compiles(self) -> bool:
        """Whether a model's layers can be packed for the CPU's compiled kernels."""
        is_plain = self.device.type == "cpu" and self.dtype == torch.float32
        return is_plain and "panels" in self.kernels and not self.device_map and can_quantize()

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def stored_shapes(model: nn.Module) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters and buffers under their checkpoint names."""
    return {
        name: tensor
        for path, module in model.named_modules()
        for _, parts in _stored(path, module)
        for name, tensor in parts.items()
    }


def float32_modules(model: nn.Module) -> list[str]:
    """Return the paths of the modules that stay in float32, whatever type the model runs in.

    These are the routers that add a bias to their experts' scores. The biases differ from each
    other by less than bfloat16 can tell apart, so rounding them sends tokens to other experts.
    """
    modules = model.named_modules()
    return [path for path, module in modules if hasattr(module, "e_score_correction_bias")]


def float32_tensors(model: nn.Module) -> set[str]:
    """Return the checkpoint names of the tensors in the `float32_modules`."""
    prefixes = tuple(f"{path}." for path in float32_modules(model))
    return {name for name in stored_tensors(model) if name.startswith(prefixes)}


def check_shapes(expected: Shapes, found: Shapes, source: object) -> None:
    faults = []
    if missing := expected.keys() - found.keys():
        faults.append(f"missing tensors: {some_of(missing)}")
    if extra := found.keys() - expected.keys():
        faults.append(f"unexpected tensors: {some_of(extra)}")
    if misshapen := [
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]:
        faults.append(f"wrong shapes: {some_of(misshapen, limit=3)}")
    if faults:
        raise EagleError(f"{source} does not match its config.json; {'; '.join(faults)}")


def load_frozen(
    model: nn.Module,
    read: Callable[[str], Tensor],
    placement: Placement,
    *,
    pack: bool = True,
    keep_int8: Collection[str] = (),  # These layers keep eight bits in an int4 model.
    keep_float32: Collection[str] = (),
) -> None:
    """Fill a model that was built on the meta device. With `pack`, replace its linear layers.

    Each layer is packed as soon as it is read, which keeps the peak memory low.
    """
    keep_float32 = {*keep_float32, *float32_modules(model)}
    for path, module in list(model.named_modules()):
        own = replace(placement, dtype=torch.float32) if path in keep_float32 else placement
        has_experts = pack and own.compiles and can_pack(module)
        is_packed = has_experts or (pack and type(module) in (nn.Linear, FusedLinear))
        for attribute, parts in list(_stored(path, module)):
            tensor = _read_joined(read, list(parts), module, own, is_packed)
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(tensor, False) if is_parameter else tensor)
        if has_experts:
            model.set_submodule(path, PackedExperts(module, partial(packed, placement=own)))
        elif is_packed:
            linear = cast(nn.Linear, module)
            model.set_submodule(path, packed(linear.weight, linear.bias, own, path in keep_int8))
            is_large, linear.weight = linear.weight.numel() > _LARGE, nn.Parameter(torch.empty(0))
            if is_large:
                release_freed_memory()
    if (
        pack
        and placement.kernels
        and placement.device.type == "cpu"
        and placement.dtype == torch.float32
    ):
        for stack in model.modules():
            if isinstance(stack, LayerStack):
                stack.fuse()


def packed(
    weight: Tensor, bias: Tensor | None, placement: Placement, keeps_int8: bool = False
) -> PackedLinear:
    if placement.precision == "none":
        return frozen_linear(weight, bias, placement.kernels, placement.dtype)
    return quantized_linear(weight, bias, "int8" if keeps_int8 else placement.precision)


def release_freed_memory() -> None:
    """glibc would keep the copies that loading has freed, which come to a sixth of the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _read_joined(
    read: Callable[[str], Tensor],
    names: list[str],
    module: nn.Module,
    placement: Placement,
    is_packed: bool,
) -> Tensor:
    pieces = [read(name) for name in names]
    tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    is_narrower = tensor.itemsize < placement.dtype.itemsize
    stays_narrow = is_narrower and (is_packed or isinstance(module, NarrowEmbedding))
    dtype = tensor.dtype if stays_narrow or not tensor.is_floating_point() else placement.dtype
    # The reader may keep using its tensor, so it is copied. Packing copies a narrow matrix anyway.
    tensor = tensor.to(
        placement.device, dtype, copy=len(pieces) == 1 and not (is_packed and is_narrower)
    )
    require(
        all(extreme.isfinite() for extreme in tensor.aminmax()),
        f"{some_of(names)} holds values that are not finite in {placement.dtype}",
    )
    return tensor


def _stored(path: str, module: nn.Module) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each parameter and buffer of one module, with the stored tensors that it is made of."""
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    for attribute, tensor in own:
        if isinstance(module, FusedLinear):
            parent = path.rpartition(".")[0]
            names = [f"{parent}.{part}.{attribute}" for part in module.parts]
            pieces = tensor.detach().split(list(module.parts.values()))
            yield attribute, dict(zip(names, pieces, strict=True))
        else:
            yield attribute, {f"{path}.{attribute}".removeprefix("."): tensor.detach()}
