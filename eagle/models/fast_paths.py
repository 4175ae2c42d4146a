"""Turn on a decoder's fast paths, each only if it gives the reference's logits on a small input.

The paths are tried in turn, and each on top of those that passed before it. One that differs or
raises is switched off again, and that step down is announced. `decoder.fast_paths` then names
exactly the paths that are in use, which is what an answer file records.

The two attention kernels share the work. Triton's serves steps and trees, and flash-attn the passes
over many tokens, such as a prefill.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.backends.cuda.flash import WIDEST_HEAD, FlashAttention
from eagle.core.target import ForwardBatch
from eagle.core.tree import Tree
from eagle.errors import first_line, require
from eagle.models.hf.logit_errors import fault_of, with_fixed_experts
from eagle.models.hf.tuned_decoder import TunedDecoder
from eagle.models.llama import LlamaDecoder
from eagle.nn.elementwise import ElementwiseOps, compiled_ops, use_ops, without_recompiling
from eagle.nn.linear import kernels_in
from eagle.nn.weights import Placement

Decoder = LlamaDecoder | TunedDecoder
_PROMPTS = (7, 2)  # The number of tokens in each row.
_PARENTS = [0, 0, 0, 1, 2]
_LARGE_TREE = 64  # A GPU's attention takes larger tiles for such a tree, which need more memory.


class _FastPath(NamedTuple):
    name: str  # As an answer file records it.
    description: str  # As a warning names it.
    switch_on: Callable[[Any], None]
    replaces: str | None = None  # This earlier path is no longer used once this one is on.


def speed_up(decoder: Decoder, placement: Placement) -> None:
    """Try each path that `placement` asks for."""
    paths = _paths_to_try(decoder, placement)
    if not paths:
        return
    is_fused = bool(decoder.fused)
    decoder.fused = None  # The reference runs without it, and it is the first path to be tried.
    check = _SelfCheck(decoder, placement, is_fused=is_fused)
    for path in paths:
        before = decoder.fused, decoder.attention, decoder.ops
        try:
            path.switch_on(decoder)
            fault = check.fault()
        except Exception as failure:  # Compilers and other projects' kernels fail in many ways.
            fault = first_line(failure)
        if not fault:
            kept = [name for name in decoder.fast_paths if name != path.replaces]
            decoder.fast_paths = [*kept, path.name]
            continue
        # Only the fused layers give a quantized model's token the same logits in every tree.
        is_needed = placement.precision != "none" and path.name == "fused"
        require(not is_needed, f"--quantize needs fused layers, but {fault}")
        decoder.fused, decoder.attention, ops = before
        _use_ops(decoder, ops)
        decoder.step_downs.add(path.description, fault)


def fast_paths(decoder: LlamaDecoder) -> list[str]:
    """Name the kernels and fast paths that are switched on, as an answer file records them."""
    return kernels_in(decoder) + decoder.fast_paths


class _SelfCheck:
    """It keeps a decoder's logits from before any fast path, and compares later ones with them.

    A path that only rounds differently may send a token to another expert, which would look like a
    fault. So a model's routers are held fixed. A fused program has its routing compiled in, and it
    gets a second chance on other tokens instead: in float32, a near tie is rare.
    """

    def __init__(self, decoder: Decoder, placement: Placement, *, is_fused: bool) -> None:
        self._decoder = decoder
        self._placement = placement
        may_have_experts = isinstance(decoder, TunedDecoder)
        self._routing = with_fixed_experts if may_have_experts and not is_fused else nullcontext
        chances = 2 if may_have_experts and is_fused else 1
        with self._routing():
            self._references = [_logits(decoder, variant) for variant in range(chances)]

    def fault(self) -> str | None:
        dtype = self._placement.dtype
        is_quantized = self._placement.precision != "none"
        for variant, reference in enumerate(self._references):
            with self._routing():
                logits = _logits(self._decoder, variant)
            fault = fault_of(logits, reference, dtype, is_quantized=is_quantized)
            if not fault:
                break
        return fault


def _paths_to_try(decoder: Decoder, placement: Placement) -> list[_FastPath]:
    """A path that the model has no use for is left out, so that it is not recorded either."""
    paths = []
    if program := decoder.fused:
        paths.append(_FastPath("fused", "fused layers", partial(_use_program, program)))
    if placement.flash and any(size <= WIDEST_HEAD for size in _head_sizes(decoder)):
        paths.append(_FastPath("flash", "flash-attn", _use_flash))
    # A transformers model has its own code for the operations that these kernels fuse.
    if placement.triton and isinstance(decoder, LlamaDecoder):
        paths.append(_FastPath("triton", "the Triton kernels", _use_triton_ops))
    if placement.triton_attention and _head_sizes(decoder):
        paths.append(
            _FastPath("triton attention", "Triton's tree attention", _use_triton_attention)
        )
    if placement.compile:
        paths.append(_FastPath("compiled", "torch.compile", _compile, replaces="triton"))
    return paths


@torch.inference_mode()
def _head_sizes(decoder: Decoder) -> list[int]:
    return [layer.head_dim for layer in decoder.new_cache(1).layers.shapes]


def _use_program(program: Any, decoder: Decoder) -> None:
    decoder.fused = program


def _use_flash(decoder: Decoder) -> None:
    decoder.attention = FlashAttention


def _use_triton_ops(decoder: Decoder) -> None:
    from eagle.backends.cuda.triton_ops import TRITON_OPS

    _use_ops(decoder, TRITON_OPS)


def _use_triton_attention(decoder: Decoder) -> None:
    from eagle.backends.cuda.triton_ops import TritonAndFlashAttention, TritonAttention

    has_flash = "flash" in decoder.fast_paths
    decoder.attention = TritonAndFlashAttention if has_flash else TritonAttention


def _use_ops(decoder: Decoder, ops: ElementwiseOps) -> None:
    if isinstance(decoder, LlamaDecoder):
        use_ops(decoder, ops)


@torch.inference_mode()
def _compile(decoder: Any) -> None:
    """torch compiles a size of 1 apart from the other sizes, so each such case runs once now."""
    program = decoder.fused
    decoder.fused = None
    use_ops(decoder, compiled_ops())
    for rows, count in product((3, 1), (5, 1)):
        tokens = torch.zeros(rows, count, dtype=torch.long, device=decoder.device)
        cache = decoder.new_cache(rows)
        decoder.forward(ForwardBatch(tokens=tokens, cache=cache, counts=[count] * rows))
    use_ops(decoder, without_recompiling(compiled_ops()))
    decoder.fused = program


@torch.inference_mode()
def _logits(decoder: Decoder, variant: int) -> Tensor:
    """Return the logits [n, vocab] of two prompts of different lengths, each with a tree.

    Each `variant` has other tokens.
    """
    parents = _PARENTS + [0] * (_LARGE_TREE - len(_PARENTS) if decoder.device.type == "cuda" else 0)
    rows = len(_PROMPTS)
    widths = [max(_PROMPTS), len(parents)]
    ids = torch.arange(rows * sum(widths), device=decoder.device).view(rows, -1)
    prompts, drafts = ((ids * 7919 + variant) % decoder.vocab_size).split(widths, 1)
    cache = decoder.new_cache(rows)
    first = decoder.forward(ForwardBatch(tokens=prompts, cache=cache, counts=_PROMPTS)).logits
    tree = Tree.build(drafts, ids.new_tensor([parents] * rows), drafts >= 0, levels=2)
    verified = decoder.forward(ForwardBatch(tokens=drafts, cache=cache, mask=tree.mask()))
    return torch.cat([first, verified.logits], 1).flatten(0, 1)
