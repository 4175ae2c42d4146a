"""Name a model's tensors as its checkpoint does, and check that the two fit.

The names are the keys of `state_dict`, except that a `FusedLinear` is stored as its separate parts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from eagle.errors import require, some_of
from eagle.nn.linear import FusedLinear

Shapes = dict[str, tuple[int, ...]]  # The shape of each tensor, by its name in a checkpoint.


class NarrowEmbedding(nn.Embedding):
    """An embedding table that is not widened to the model's type when it loads, to save memory.

    The caller must convert the vectors that it looks up.
    """


class _WithoutInitialization(TorchFunctionMode):
    """Skips a function of `torch.nn.init` if the tensor that it fills is on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Within this context, modules are built on the meta device, where tensors have only shapes.

    Their random initialization is skipped too, because on that device it imports torch's compiler,
    which takes half a second.
    """
    with torch.device("meta"), _WithoutInitialization():
        yield


def stored_shapes(model: nn.Module) -> Shapes:
    """Return the shapes that a checkpoint of `model` must have."""
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters and buffers under their checkpoint names, without copies."""
    tensors: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        for _, parts in stored_parts(path, module):
            tensors.update(parts)
    return tensors


def stored_parts(path: str, module: nn.Module) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """For each parameter and buffer of `module`, yield its name and how a checkpoint stores it.

    The second item maps checkpoint names to tensors. It has one entry, except in a `FusedLinear`,
    where it has one for each part.

    `path` is the module's name in its model. The module's children are left out.
    """
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    for attribute, tensor in tensors:
        if isinstance(module, FusedLinear):
            parent_path = path.rpartition(".")[0]
            names = [f"{parent_path}.{part}.{attribute}" for part in module.parts]
            parts = tensor.detach().split(list(module.parts.values()))
            yield attribute, dict(zip(names, parts, strict=True))
        else:
            name = f"{path}.{attribute}" if path else attribute
            yield attribute, {name: tensor.detach()}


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


def check_shapes(expected: Shapes, stored: Shapes, source: object) -> None:
    """Raise an error that names every kind of difference, unless `stored` equals `expected`."""
    faults = shape_faults(expected, stored)
    require(not faults, f"{source} does not match its config.json; {faults}")


def shape_faults(expected: Shapes, stored: Shapes) -> str:
    """Describe every kind of difference between two sets of tensors. No difference gives ""."""
    missing = expected.keys() - stored.keys()
    unexpected = stored.keys() - expected.keys()
    misshapen = [
        f"{name} is {list(stored[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in stored and stored[name] != shape
    ]

    faults = []
    if missing:
        faults.append(f"missing tensors: {some_of(missing)}")
    if unexpected:
        faults.append(f"unexpected tensors: {some_of(unexpected)}")
    if misshapen:
        faults.append(f"wrong shapes: {some_of(misshapen, limit=3)}")
    return "; ".join(faults)
