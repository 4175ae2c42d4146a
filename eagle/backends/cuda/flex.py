"""Attention over ranges of keys as one kernel of torch's flex attention, for training on a GPU.

Flex attention must be compiled, or it holds the score of every pair of a query and a key. torch
recompiles the kernel whenever a call breaks an assumption that torch made about the earlier calls.
After eight compilations, torch quietly stops compiling. The lengths change with each training step,
so this file makes all calls look alike. Lengths are padded to at least two whole blocks of `_BLOCK`
tokens, torch may not assume that two lengths are equal, and the tensors always have the same
layout.

The differences that remain are a call's `Signature`. A run has about three signatures: the target's
pass, the head's, and the head's without gradients. Each is compiled once, and is compared with
tiled attention before its first use.

This file uses the same terms as `eagle.nn.ranges`. The *context* is the keys of the text. A set of
*draft keys* has one key for each query, such as the keys of one unrolled level. A key's *place* is
its index in the context, or the context's length plus its index in its set of draft keys.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from eagle.core.step_downs import StepDowns
from eagle.errors import first_line
from eagle.nn.ranges import KeysAndValues, RangeAttention, Ranges, attend_in_tiles, is_within

Kernel = Callable[..., Tensor]  # A kernel takes the arguments of `flex_attention`.
_BLOCK = 128  # The mask describes queries and keys in blocks of this many.
_MIN_BLOCKS = 2  # With one block, torch would compile again, since it treats a size of 1 specially.
# A signature may be compiled this many times. One is enough for most runs. The others allow for
# rare changes, as when a tensor outgrows 32-bit indices.
_MAX_COMPILATIONS = 3

_TRIAL_LENGTHS = (333, 700)  # A kernel is checked on rows of these lengths.
# A kernel is tested on a row that packs several texts of this length, as a training batch does.
_TRIAL_TEXT_LENGTH = 300
# The relative error that a kernel may have, by the bytes in one number of its dtype.
_TOLERANCE_BY_ITEMSIZE = {2: 0.05, 4: 0.005}


class Signature(NamedTuple):
    """All that the compiled kernel of a call depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    needs_gradient: bool

    @staticmethod
    def of(query: Tensor, context: KeysAndValues, drafts: Sequence[KeysAndValues]) -> "Signature":
        tensors = [query, *context]
        for keys_and_values in drafts:
            tensors.extend(keys_and_values)
        is_trained = any(tensor.requires_grad for tensor in tensors)
        return Signature(
            device=query.device,
            dtype=query.dtype,
            heads=query.shape[1],
            kv_heads=context[0].shape[1],
            head_dim=query.shape[3],
            needs_gradient=torch.is_grad_enabled() and is_trained,
        )


class FlexAttention:
    """A `RangeAttention` that compiles and checks one kernel for each signature."""

    def __init__(self, reference: RangeAttention = attend_in_tiles) -> None:
        """Check each kernel against `reference`, which also replaces a kernel that fails."""
        self.step_downs = StepDowns("training")
        self._reference = reference
        self._kernels: dict[Signature, Kernel | None] = {}  # None means that the kernel failed.

    def __call__(
        self, query: Tensor, ranges: Ranges, context: KeysAndValues, drafts: Sequence[KeysAndValues]
    ) -> Tensor:
        signature = Signature.of(query, context, drafts)
        if signature not in self._kernels:
            self._add_kernel(signature)

        kernel = self._kernels[signature]
        if kernel is not None:
            try:
                return attend_with(kernel, query, ranges, context, drafts)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self._step_down(signature, "torch keeps compiling it anew")
        return self._reference(query, ranges, context, drafts)

    def _add_kernel(self, signature: Signature) -> None:
        kernel = _compiled_kernel()
        self._kernels[signature] = kernel
        fault = _fault_of(partial(attend_with, kernel), self._reference, signature)
        if fault is not None:
            self._step_down(signature, fault)

    def _step_down(self, signature: Signature, cause: str) -> None:
        """Stop using flex attention for `signature`. Warn of that, and record the `cause`."""
        self._kernels[signature] = None
        dtype = str(signature.dtype).removeprefix("torch.")
        self.step_downs.add(f"flex attention for {dtype} heads of {signature.head_dim}", cause)


def attend_with(
    kernel: Kernel,
    query: Tensor,
    ranges: Ranges,
    context: KeysAndValues,
    drafts: Sequence[KeysAndValues],
) -> Tensor:
    """Compute a `RangeAttention` with `kernel`, in a way that does not make torch recompile it.

    The context and each set of draft keys are padded to whole blocks, and joined into one tensor.
    """
    needs_gradient = Signature.of(query, context, drafts).needs_gradient
    # By default torch assumes that two sizes which are equal in the first call are always equal.
    distinct_sizes = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient), distinct_sizes:
        key_parts, value_parts = zip(context, *drafts, strict=True)
        padded_query = _padded_and_joined([query])
        keys = _padded_and_joined(key_parts)
        values = _padded_and_joined(value_parts)

        # If any input needs a gradient, `requires_grad` is set on all three inputs. Otherwise torch
        # would compile anew for each combination.
        for tensor in (padded_query, keys, values):
            if needs_gradient and not tensor.requires_grad:
                tensor.requires_grad_()

        mask = block_mask(ranges, context[0].shape[2], len(drafts), query.device)
        output = kernel(padded_query, keys, values, block_mask=mask, enable_gqa=True)
        return output[:, :, : query.shape[2]]


def block_mask(
    ranges: Ranges, context_length: int, draft_sets: int, device: torch.device
) -> BlockMask:
    """Return the mask over a context and some sets of draft keys, each padded to whole blocks.

    The mask is worked out from the ranges, because torch's `create_block_mask` would first test
    every pair of a query and a key.
    """
    context_length += _padding(context_length)
    # `bounds` is [4, queries]. Each query sees one range of context keys and one of draft keys, and
    # the four rows are the start and the end of each range.
    bounds = ranges.bounds(context_length)
    # Each padding query sees what the last real query sees, so that its softmax is not empty.
    padding_bounds = bounds[:, -1:].expand(-1, _padding(bounds.shape[1]))
    bounds = torch.cat([bounds, padding_bounds], 1)

    # Every set of draft keys has the same places, so that a single range covers all the sets.
    context_places = torch.arange(context_length, device="cpu")
    draft_places = torch.arange(context_length, context_length + bounds.shape[1], device="cpu")
    places = torch.cat([context_places] + [draft_places] * draft_sets)

    is_partial, is_full = _classify_blocks(bounds, places[::_BLOCK])
    partial_counts, partial_indices = _list_blocks(is_partial)
    full_counts, full_indices = _list_blocks(is_full)

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.int32, non_blocking=True)

    places = on_device(places)
    first, end, draft_first, draft_end = map(on_device, bounds)

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query_bounds = (first[query], end[query], draft_first[query], draft_end[query])
        return is_within(places[key], query_bounds)

    return BlockMask.from_kv_blocks(
        on_device(partial_counts),
        on_device(partial_indices),
        on_device(full_counts),
        on_device(full_indices),
        BLOCK_SIZE=_BLOCK,
        mask_mod=is_visible,
    )


def _classify_blocks(bounds: Tensor, key_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return which blocks of keys each block of queries sees in part, and which it sees in full.

    Each query sees one range of context keys and one range of draft keys. `bounds` [4, queries]
    holds the context range's start and end, and then the draft range's start and end. `key_starts`
    holds the place of each block's first key.

    Both results are [query blocks, key blocks]. The kernel masks the partial blocks, and skips the
    unseen ones.
    """
    bounds_by_block = bounds.unflatten(1, (-1, _BLOCK))
    lowest = bounds_by_block.amin(2, keepdim=True)
    highest = bounds_by_block.amax(2, keepdim=True)
    key_ends = key_starts + _BLOCK

    # The even rows of `bounds` are the starts of the two ranges, and the odd rows are their ends.
    overlaps_range = (key_ends > lowest[::2]) & (key_starts < highest[1::2])
    is_seen = overlaps_range.any(0)
    # A block is full only if it lies inside the context range of every query in the query block.
    latest_context_start = highest[0]
    earliest_context_end = lowest[1]
    is_full = (key_starts >= latest_context_start) & (key_ends <= earliest_context_end)
    return is_seen & ~is_full, is_full


def _list_blocks(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a mask [query blocks, key blocks] into the counts and indices that `BlockMask` takes.

    For each block of queries, the indices of the key blocks that are True come first. The count is
    the number of these True blocks.
    """
    indices = is_listed.argsort(dim=1, descending=True, stable=True)
    return is_listed.sum(1)[None, None], indices[None, None]


def _padding(length: int) -> int:
    """Return how many tokens pad `length` to a whole number of blocks, at least `_MIN_BLOCKS`."""
    return max(-length % _BLOCK, _MIN_BLOCKS * _BLOCK - length)


def _padded_and_joined(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors [1, heads, tokens, head_dim] along their tokens, each with its padding."""
    pieces = []
    for part in parts:
        rows, heads, tokens, head_dim = part.shape
        pieces.append(part)
        pieces.append(part.new_zeros(rows, heads, _padding(tokens), head_dim))
    return torch.cat(pieces, 2)


def _compiled_kernel() -> Kernel:
    """Return flex attention under `torch.compile`, with a separate limit of `_MAX_COMPILATIONS`.

    With `fullgraph`, reaching the limit raises an error, so the kernel never runs uncompiled.
    """
    return torch.compile(  # type: ignore[call-overload]
        flex_attention,
        dynamic=True,
        fullgraph=True,
        recompile_limit=_MAX_COMPILATIONS,
        isolate_recompiles=True,
    )


def _fault_of(
    attend: RangeAttention, reference: RangeAttention, signature: Signature
) -> str | None:
    """Say how `attend` fails or differs from `reference`, or return None if the two agree."""
    # The caller may run under activation checkpointing, whose hooks must not see this check's
    # tensors. These neutral hooks override them.
    plain_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with plain_hooks:
            for length in _TRIAL_LENGTHS:
                result = _trial(attend, signature, length)
                expected = _trial(reference, signature, length)
                max_error = _TOLERANCE_BY_ITEMSIZE[signature.dtype.itemsize] * expected.norm()
                is_close = (result - expected).norm() <= max_error  # A NaN is not close.
                if not is_close:
                    return "it differs from torch's standard attention"
    except Exception as error:  # A compiler may raise any error.
        return first_line(error)
    return None


def _trial(attend: RangeAttention, signature: Signature, length: int) -> Tensor:
    """Attend over a random row of several texts, with one set of draft keys.

    Return the output, joined with the inputs' gradients if the signature needs gradients.
    """
    # One random tensor is split into the queries and the four tensors of keys and values.
    head_counts = [signature.heads] + [signature.kv_heads] * 4
    generator = torch.Generator("cpu").manual_seed(0)
    shape = (1, sum(head_counts), length, signature.head_dim)
    inputs = torch.randn(shape, generator=generator, device="cpu")
    inputs = inputs.to(signature.device, signature.dtype).requires_grad_(signature.needs_gradient)
    query, keys, values, draft_keys, draft_values = inputs.split(head_counts, 1)

    columns = torch.arange(length, device="cpu")
    ranges = Ranges(first=columns - columns % _TRIAL_TEXT_LENGTH, end=columns + 1)
    output = attend(query, ranges, (keys, values), [(draft_keys, draft_values)]).float()
    if not signature.needs_gradient:
        return output

    (gradient,) = torch.autograd.grad(output.square().sum(), inputs)
    return torch.cat([output.detach(), gradient.float()], 1)
