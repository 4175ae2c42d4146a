"""Fill an empty model with weights that will not be trained, packed for its back end.

Packing converts a weight to the layout that the back end's kernels read. Each module is packed as
soon as it has been read, so the unpacked model is never held in full.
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
from eagle.nn.quantized.tensor import QuantizedTensor, dequantized
from eagle.nn.stack import LayerStack
from eagle.nn.weights import NarrowEmbedding, float32_modules, stored_parts

ReadTensor = Callable[[str], Tensor]  # It reads a tensor, given its name in the checkpoint.
# Freed memory goes back to the system each time this many weights have been packed. Until then the
# next layers reuse it, which is faster than getting new memory.
_WEIGHTS_BETWEEN_RELEASES = 2**25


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

    With `pack`, the linear layers are replaced by the back end's packed layers. Each `LayerStack`
    is then fused into one compiled program, if the back end can do that. `keep_int8` lists the
    paths of the modules that stay int8 when the rest is quantized to int4. `keep_float32` lists the
    paths of the modules that compute in float32, whatever the model's dtype.
    """
    float32_paths = {*keep_float32, *float32_modules(model)}
    weights_since_release = 0
    for path, module in _in_loading_order(model):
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
            weights_since_release += linear.weight.numel()
            # The list that this loop runs over still holds the replaced layer. Its weight is
            # dropped here, so that the memory is freed before the loop ends.
            linear.weight = nn.Parameter(torch.empty(0))
            if weights_since_release > _WEIGHTS_BETWEEN_RELEASES:
                release_freed_memory()
                weights_since_release = 0
    release_freed_memory()

    if pack and placement.can_fuse:
        for module in model.modules():
            if isinstance(module, LayerStack):
                module.fused = _TracedStack(module, placement.backend)


def _in_loading_order(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the modules by path, with the largest linear layers first.

    That is usually just the output layer. Its temporary copies then come while most of the model is
    still absent, which lowers the peak of memory.
    """
    modules = dict(model.named_modules())
    sizes = {
        path: module.weight.numel()
        for path, module in modules.items()
        if isinstance(module, nn.Linear)
    }
    largest = max(sizes.values(), default=0)
    return sorted(modules.items(), key=lambda item: sizes.get(item[0]) != largest)


def _fill(
    path: str, module: nn.Module, read: ReadTensor, placement: Placement, *, will_be_packed: bool
) -> None:
    """Read the parameters and buffers that belong directly to `module`, and not to its children."""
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
    was_quantized = isinstance(tensor, QuantizedTensor)
    if will_be_packed and was_quantized:
        return tensor.to(placement.device, placement.dtype)  # Its reader has checked its values.
    tensor = dequantized(tensor)

    # A matrix that is stored in a smaller dtype than the model's keeps that dtype in two cases:
    # - It will be packed. Packing then converts it if the kernel needs that.
    # - It is the table of a `NarrowEmbedding`, whose caller converts the vectors that it looks up.
    is_narrower = tensor.itemsize < placement.dtype.itemsize
    stays_narrow = is_narrower and (will_be_packed or isinstance(module, NarrowEmbedding))
    keeps_dtype = stays_narrow or not tensor.is_floating_point()
    dtype = tensor.dtype if keeps_dtype else placement.dtype

    # The model needs its own copy, because the source behind `read` may go on using the tensor. No
    # copy is made here if `torch.cat` or dequantizing made one, or packing a smaller dtype will.
    is_copied_anyway = len(parts) > 1 or was_quantized or (will_be_packed and is_narrower)
    tensor = tensor.to(placement.device, dtype, copy=not is_copied_anyway)
    require(
        all(extreme.isfinite() for extreme in tensor.aminmax()),
        f"{some_of(names)} holds values that are not finite in {placement.dtype}",
    )
    return tensor


class _TracedStack:
    """The `FusedStack` that runs a compiled trace of one token's pass through `stack`."""

    def __init__(
        self, stack: LayerStack, backend: Backend, skipped: frozenset[int] = frozenset()
    ) -> None:
        self._stack = stack
        self._backend = backend
        self._tracer = backend.new_tracer(AttentionLayers.of(stack.shape))
        self._source = torch.zeros(1, 1, stack.shape.hidden_size)
        with self._tracer.recording(self._source):
            self._states = stack.tapped_states(
                self._source, self._tracer, range(len(stack)), skipped
            )

    def __call__(self, hidden: Tensor, attend: CachedAttention, taps: Sequence[int]) -> Tensor:
        def results() -> list[Tensor]:
            return [self._states[tap] for tap in taps] + [self._states[-1]]

        # `taps` lists the layers whose inputs are returned. A separate program is compiled for each
        # such list, at its first use.
        return self._tracer.compile(tuple(taps), self._source, results).run_over(hidden, attend)

    def without(self, skipped: frozenset[int]) -> "_TracedStack":
        return _TracedStack(self._stack, self._backend, skipped)

    def refresh(self) -> None:
        self._tracer.refresh()
