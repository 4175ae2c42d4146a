"""Turn on a decoder's fast paths, each only if it gives the reference's logits on a small input."""

import logging
from collections.abc import Callable
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle.core.tree import Tree
from eagle.errors import first_line, require
from eagle.nn.elementwise import ElementwiseOps, compiled_ops, use_ops, without_recompiling
from eagle.nn.flash import FlashAttention
from eagle.nn.linear import kernels_in
from eagle.nn.weights import Placement
from eagle.targets.hf.probe import fault_of
from eagle.targets.hf.tuned_decoder import TunedDecoder
from eagle.targets.llama import LlamaDecoder

Decoder = LlamaDecoder | TunedDecoder
_PROMPTS = (7, 2)  # The number of tokens in each row.
_PARENTS = [0, 0, 0, 1, 2]
_LARGE_TREE = 64  # A GPU's attention takes larger tiles for such a tree, which need more memory.
_DESCRIPTIONS = {
    "fused": "fused layers",
    "flash": "flash-attn",
    "triton": "the Triton kernels",
    "triton attention": "Triton's tree attention",
    "compiled": "torch.compile",
}


def speed_up(decoder: Decoder, placement: Placement) -> None:
    """Try each path that `placement` asks for. A later path replaces an earlier one of its kind."""
    fused, decoder.fused = decoder.fused, None
    is_own = isinstance(decoder, LlamaDecoder)  # A transformers model has its own elementwise code.
    paths: dict[str, tuple[object, Callable[[], object]]] = {
        "fused": (fused, lambda: setattr(decoder, "fused", fused)),
        "flash": (placement.flash, lambda: setattr(decoder, "attention", FlashAttention)),
        "triton": (is_own and placement.triton, lambda: _use_ops(decoder, _triton().TRITON_OPS)),
        "triton attention": (
            placement.triton_attention,
            lambda: setattr(decoder, "attention", _triton().TritonAttention),
        ),
        "compiled": (placement.compile, lambda: _compile(decoder)),
    }
    switches = {name: switch for name, (asked, switch) in paths.items() if asked}
    if not switches:
        return
    reference, is_quantized = _logits(decoder), placement.precision != "none"
    for name, switch_on in switches.items():
        before = decoder.fused, decoder.attention, decoder.ops
        try:
            switch_on()
            fault = fault_of(
                _logits(decoder), reference, placement.dtype, is_quantized=is_quantized
            )
        except Exception as failure:  # Compilers and other projects' kernels fail in many ways.
            fault = first_line(failure)
        if not fault:
            decoder.fast_paths.append(name)
            continue
        # Only the fused layers give a quantized model's token the same logits in every tree.
        require(name != "fused" or not is_quantized, f"--quantize needs fused layers, but {fault}")
        decoder.fused, decoder.attention, ops = before
        _use_ops(decoder, ops)
        message = "decoding more slowly, without %s: %s"
        logging.getLogger(__name__).warning(message, _DESCRIPTIONS[name], fault)


def _use_ops(decoder: Decoder, ops: ElementwiseOps) -> None:
    if isinstance(decoder, LlamaDecoder):
        use_ops(decoder, ops)


@torch.inference_mode()
def _compile(decoder: Any) -> None:
    """torch compiles a size of 1 apart from the other sizes, so each such case runs once now."""
    fused, decoder.fused = decoder.fused, None
    use_ops(decoder, compiled_ops())
    for rows, count in product((3, 1), (5, 1)):
        tokens = torch.zeros(rows, count, dtype=torch.long, device=decoder.device)
        decoder.prefill(tokens, [count] * rows, decoder.new_cache(rows))
    use_ops(decoder, without_recompiling(compiled_ops()))
    decoder.fused = fused


def _triton() -> ModuleType:
    from eagle.nn import triton_ops

    return triton_ops


@torch.inference_mode()
def _logits(decoder: Decoder) -> Tensor:
    """Return the logits [n, vocab] of two prompts of different lengths, each with a tree."""
    parents = _PARENTS + [0] * (_LARGE_TREE - len(_PARENTS) if decoder.device.type == "cuda" else 0)
    rows, longest, nodes = len(_PROMPTS), max(_PROMPTS), len(parents)
    ids = torch.arange(rows * (longest + nodes), device=decoder.device).view(rows, -1)
    prompts, drafts = (ids * 7919 % decoder.vocab_size).split([longest, nodes], 1)
    cache = decoder.new_cache(rows)
    first = decoder.prefill(prompts, _PROMPTS, cache).logits
    tree = Tree.build(drafts, ids.new_tensor([parents] * rows), drafts >= 0, levels=2)
    return torch.cat([first, decoder.verify(drafts, tree.mask(), cache).logits], 1).flatten(0, 1)


def fast_paths(decoder: LlamaDecoder) -> list[str]:
    """Name the kernels and fast paths that are switched on, as an answer file records them."""
    return kernels_in(decoder) + decoder.fast_paths
