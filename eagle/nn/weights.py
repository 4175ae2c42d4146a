"""Move weights between modules and checkpoints. A fused projection is stored as its parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from eagle.errors import EagleError, require, some_of
from eagle.nn.linear import CPU_KERNELS, FusedLinear, frozen_linear
from eagle.nn.stack import LayerStack

Shapes = dict[str, tuple[int, ...]]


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
    # The rest are the native decoder's fast paths.
    graphs: bool = False
    flash: bool = False
    compile: bool = False
    triton: bool = False
    triton_attention: bool = False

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
    model: nn.Module, read: Callable[[str], Tensor], placement: Placement, *, pack: bool = True
) -> None:
    """Fill a model that was built on the meta device. With `pack`, replace its linear layers.

    Each layer is packed as soon as it is read, which keeps the peak memory low.
    """
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        for attribute, parts in list(_stored(path, module)):
            pieces = [read(name) for name in parts]
            tensor = _placed(torch.cat(pieces) if pieces[0].dim() else pieces[0], module, placement)
            require(
                all(extreme.isfinite() for extreme in tensor.aminmax()),
                f"{some_of(parts)} holds values that are not finite in {placement.dtype}",
            )
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(tensor, False) if is_parameter else tensor)
        if pack and type(module) in (nn.Linear, FusedLinear):
            linear = cast(nn.Linear, module)
            model.set_submodule(path, frozen_linear(linear.weight, linear.bias, placement.kernels))
    if placement.kernels and placement.device.type == "cpu" and placement.dtype == torch.float32:
        for stack in model.modules():
            if isinstance(stack, LayerStack):
                stack.fuse()


def _placed(tensor: Tensor, module: nn.Module, placement: Placement) -> Tensor:
    stays_narrow = (
        isinstance(module, NarrowEmbedding) and tensor.itemsize < placement.dtype.itemsize
    )
    keeps_type = stays_narrow or not tensor.is_floating_point()
    return tensor.to(placement.device, tensor.dtype if keeps_type else placement.dtype)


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
