"""Fill an empty model with weights that will not be trained, packed for its back end.

Each module is packed as soon as it has been read, so the unpacked model is never held in full.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from eagle.backends.host_memory import release_freed_memory
from eagle.backends.interface import Backend
from eagle.errors import require, some_of
from eagle.models.hf.experts import PackedExperts, can_pack_experts
from eagle.models.placement import Placement
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.linear import FusedLinear
from eagle.nn.stack import LayerStack
from eagle.nn.weights import NarrowEmbedding, float32_modules, stored_parts

ReadTensor = Callable[[str], Tensor]  # It returns the tensor that has a name in a checkpoint.
_LARGE_LAYER = 2**20  # Freed memory is released after packing a layer with more weights than this.


def load_frozen(
    model: nn.Module,
    read: ReadTensor,
    placement: Placement,
    *,
    pack: bool = True,
    keep_int8: Collection[str] = (),
    keep_float32: Collection[str] = (),
) -> None:
    """Fill a model that was built on the meta device.

    With `pack`, its linear layers are replaced by packed ones, and each `LayerStack` is fused if
    the back end can do that. The modules whose paths are in `keep_int8` keep eight bits in an int4
    model, and those in `keep_float32` compute in float32 in any model.
    """
    float32_paths = {*keep_float32, *float32_modules(model)}
    for path, module in list(model.named_modules()):
        module_placement = placement
        if path in float32_paths:
            module_placement = replace(placement, dtype=torch.float32)
        packs_experts = pack and module_placement.can_fuse and can_pack_experts(module)
        packs_linear = pack and type(module) in (nn.Linear, FusedLinear)

        _fill(path, module, read, module_placement, will_be_packed=packs_experts or packs_linear)
        if packs_experts:
            model.set_submodule(path, PackedExperts(module, module_placement))
        elif packs_linear:
            linear = cast(nn.Linear, module)
            packed = module_placement.pack(linear.weight, linear.bias, keeps_int8=path in keep_int8)
            model.set_submodule(path, packed)
            _free_weight(linear)

    if pack and placement.can_fuse:
        for module in model.modules():
            if isinstance(module, LayerStack):
                _fuse(module, placement.backend)


def _fill(
    path: str, module: nn.Module, read: ReadTensor, placement: Placement, *, will_be_packed: bool
) -> None:
    """Read the parameters and buffers of one module, but not those of its children."""
    for attribute, parts in list(stored_parts(path, module)):
        tensor = _read_joined(read, list(parts), module, placement, will_be_packed=will_be_packed)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)


def _read_joined(
    read: ReadTensor,
    names: list[str],
    module: nn.Module,
    placement: Placement,
    *,
    will_be_packed: bool,
) -> Tensor:
    """Read the stored parts of one tensor, and return them joined, on the placement's device."""
    parts = [read(name) for name in names]
    tensor = torch.cat(parts) if len(parts) > 1 else parts[0]

    # Packing widens a narrow matrix if its kernel needs that, and an embedding's caller does too.
    is_narrower = tensor.itemsize < placement.dtype.itemsize
    stays_narrow = is_narrower and (will_be_packed or isinstance(module, NarrowEmbedding))
    keeps_dtype = stays_narrow or not tensor.is_floating_point()
    dtype = tensor.dtype if keeps_dtype else placement.dtype

    # `read` may keep using its tensor, so the model needs a copy. Joining parts makes one, and so
    # does packing a narrow matrix.
    is_copied_anyway = len(parts) > 1 or (will_be_packed and is_narrower)
    tensor = tensor.to(placement.device, dtype, copy=not is_copied_anyway)
    require(
        all(extreme.isfinite() for extreme in tensor.aminmax()),
        f"{some_of(names)} holds values that are not finite in {placement.dtype}",
    )
    return tensor


def _free_weight(linear: nn.Linear) -> None:
    """Drop the unpacked weight of a replaced layer, to which the list of modules still refers."""
    is_large = linear.weight.numel() > _LARGE_LAYER
    linear.weight = nn.Parameter(torch.empty(0))
    if is_large:
        release_freed_memory()


def _fuse(stack: LayerStack, backend: Backend) -> None:
    """Record one token's pass through a packed stack, and make the stack decode through it."""
    tracer = backend.new_tracer(stack, AttentionLayers.of(stack.shape))
    source = torch.zeros(1, 1, stack.shape.hidden_size)
    with tracer.recording(source):
        states = stack.tapped_states(source, tracer, range(len(stack)))

    def run_fused(hidden: Tensor, attention: CachedAttention, taps: Sequence[int]) -> Tensor:
        def results() -> list[Tensor]:
            return [states[tap] for tap in taps] + [states[-1]]

        # Each choice of taps gets a program of its own, which is compiled at its first use.
        return tracer.compile(tuple(taps), source, results).run_over(hidden, attention)

    stack.fused = run_fused
