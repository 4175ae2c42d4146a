"""Attention over ranges of keys as one kernel of torch's flex attention, for training on a GPU.

Flex attention must be compiled, or it holds the score of every pair of a query and a key. torch
compiles it anew whenever a call differs from the earlier ones in anything that it has assumed, and
after eight times it quietly stops compiling. Each step of training has other lengths, so the calls
are made alike here: lengths are padded to at least two whole blocks, no two of them are assumed to
be equal, and the tensors always have the same layout.

What is left is a call's `Signature`. A run has about three: the target's pass, the head's, and the
head's without gradients. Each is compiled once, and is compared with attention in tiles before its
first use.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from eagle.core.step_downs import StepDowns
from eagle.errors import first_line
from eagle.nn.ranges import KeysAndValues, RangeAttention, Ranges, attend_in_tiles, is_within

Kernel = Callable[..., Tensor]  # It takes the arguments of `flex_attention`.
_BLOCK = 128
_FEWEST_BLOCKS = 2  # torch compiles a size of 1 apart from the other sizes.
# A signature may be compiled this many times. The spares are for what changes at most once in a
# run, as when a tensor outgrows 32-bit indices.
_MOST_COMPILATIONS = 3
_CHECKED_LENGTHS = (333, 700)
_TOLERANCE = {2: 0.05, 4: 0.005}  # A relative error, by the bytes of a number.


class Signature(NamedTuple):
    """All that the compiled kernel of a call depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    needs_gradient: bool

    @staticmethod
    def of(query: Tensor, context: KeysAndValues, own: Sequence[KeysAndValues]) -> "Signature":
        tensors = [query, *context, *(tensor for pair in own for tensor in pair)]
        return Signature(
            device=query.device,
            dtype=query.dtype,
            heads=query.shape[1],
            kv_heads=context[0].shape[1],
            head_dim=query.shape[3],
            needs_gradient=torch.is_grad_enabled() and any(t.requires_grad for t in tensors),
        )


class FlexAttention:
    """A `RangeAttention`. A signature whose kernel fails is served by attention in tiles."""

    def __init__(self) -> None:
        self.step_downs = StepDowns("training")
        self._kernels: dict[Signature, Kernel | None] = {}

    def __call__(
        self, query: Tensor, ranges: Ranges, context: KeysAndValues, own: Sequence[KeysAndValues]
    ) -> Tensor:
        signature = Signature.of(query, context, own)
        if signature not in self._kernels:
            kernel = _compiled_kernel()
            self._kernels[signature] = kernel
            if fault := _fault_of(kernel, signature):
                self._step_down(signature, fault)
        if checked_kernel := self._kernels[signature]:
            try:
                return attend_with(checked_kernel, query, ranges, context, own)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self._step_down(signature, "torch keeps compiling it anew")
        return attend_in_tiles(query, ranges, context, own)

    def _step_down(self, signature: Signature, cause: str) -> None:
        self._kernels[signature] = None
        dtype = str(signature.dtype).removeprefix("torch.")
        self.step_downs.add(f"flex attention for {dtype} heads of {signature.head_dim}", cause)


def attend_with(
    kernel: Kernel,
    query: Tensor,
    ranges: Ranges,
    context: KeysAndValues,
    own: Sequence[KeysAndValues],
) -> Tensor:
    needs_gradient = Signature.of(query, context, own).needs_gradient
    # By default torch assumes that two sizes which are equal in the first call are always equal.
    distinct_sizes = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient), distinct_sizes:
        keys, values = zip(context, *own, strict=True)
        inputs = [_padded_and_joined(parts) for parts in ([query], keys, values)]
        for tensor in inputs:
            if needs_gradient and not tensor.requires_grad:
                tensor.requires_grad_()
        mask = block_mask(ranges, context[0].shape[2], len(own), query.device)
        return kernel(*inputs, block_mask=mask, enable_gqa=True)[:, :, : query.shape[2]]


def block_mask(ranges: Ranges, context: int, sets: int, device: torch.device) -> BlockMask:
    """Return the mask over a context and `sets` sets of own keys, which are each padded.

    torch's `create_block_mask` would first test every pair of a query and a key.
    """
    context += _padding(context)
    bounds = ranges.bounds(context)
    padding = bounds[:, -1:].expand(-1, _padding(bounds.shape[1]))  # It repeats the last query.
    bounds = torch.cat([bounds, padding], 1)
    own_places = torch.arange(context, context + bounds.shape[1], device="cpu")
    places = torch.cat([torch.arange(context, device="cpu"), *[own_places] * sets])

    # A block of keys is skipped if no query of a block sees it, and unmasked if they all do.
    starts = places[::_BLOCK]
    by_block = bounds.unflatten(1, (-1, _BLOCK))
    lowest = by_block.amin(2, keepdim=True)
    highest = by_block.amax(2, keepdim=True)
    is_touched = ((starts + _BLOCK > lowest[::2]) & (starts < highest[1::2])).any(0)
    is_full = (starts >= highest[0]) & (starts + _BLOCK <= lowest[1])
    tables = [*_listed(is_touched & ~is_full), *_listed(is_full)]

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.int32, non_blocking=True)

    places = on_device(places)
    first, end, own_first, own_end = map(on_device, bounds)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_within(places[key], (first[query], end[query], own_first[query], own_end[query]))

    return BlockMask.from_kv_blocks(*map(on_device, tables), BLOCK_SIZE=_BLOCK, mask_mod=sees)  # type: ignore[misc, arg-type]


def _compiled_kernel() -> Kernel:
    """With `fullgraph`, reaching the limit is an error, and never runs the kernel uncompiled."""
    return torch.compile(  # type: ignore[call-overload]
        flex_attention,
        dynamic=True,
        fullgraph=True,
        recompile_limit=_MOST_COMPILATIONS,
        isolate_recompiles=True,
    )


def _fault_of(kernel: Kernel, signature: Signature) -> str | None:
    """Compare the kernel's output, and its gradients if they are needed, with those of tiles."""

    def attend(*inputs: Any) -> Tensor:
        return attend_with(kernel, *inputs)

    # The caller may be a layer that is recomputed, whose hooks must not see this check's tensors.
    plain_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with plain_hooks:
            for length in _CHECKED_LENGTHS:
                result = _trial(attend, signature, length)
                expected = _trial(attend_in_tiles, signature, length)
                allowed = _TOLERANCE[signature.dtype.itemsize] * expected.norm()
                if not (result - expected).norm() <= allowed:
                    return "it differs from torch's standard attention"
    except Exception as error:  # A compiler may raise any error.
        return first_line(error)
    return None


def _trial(attend: RangeAttention, signature: Signature, length: int) -> Tensor:
    """Attend within texts of 300 random tokens, with one set of own keys."""
    heads = [signature.heads, *[signature.kv_heads] * 4]
    seeded = torch.Generator("cpu").manual_seed(0)
    inputs = torch.randn(1, sum(heads), length, signature.head_dim, generator=seeded, device="cpu")
    inputs = inputs.to(signature.device, signature.dtype).requires_grad_(signature.needs_gradient)
    query, keys, values, own_keys, own_values = inputs.split(heads, 1)
    columns = torch.arange(length, device="cpu")
    ranges = Ranges(columns - columns % 300, columns + 1)
    output = attend(query, ranges, (keys, values), [(own_keys, own_values)]).float()
    if not signature.needs_gradient:
        return output
    (gradient,) = torch.autograd.grad(output.square().sum(), inputs)
    return torch.cat([output.detach(), gradient.float()], 1)


def _padding(length: int) -> int:
    return max(-length % _BLOCK, _FEWEST_BLOCKS * _BLOCK - length)


def _padded_and_joined(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors [1, heads, tokens, head_dim] along their tokens, each with its padding."""
    pieces = []
    for part in parts:
        rows, heads, tokens, head_dim = part.shape
        pieces += [part, part.new_zeros(rows, heads, _padding(tokens), head_dim)]
    return torch.cat(pieces, 2)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks of keys each block of queries has, and their numbers."""
    numbers = chosen.argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1)[None, None], numbers[None, None]
