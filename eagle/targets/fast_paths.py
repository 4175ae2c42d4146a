"""Turn on a decoder's fast paths, each only if it gives the reference's logits on a small input."""

import logging
from collections.abc import Callable
from itertools import product
from types import ModuleType

import torch
from torch import Tensor

from eagle.core.tree import Tree
from eagle.errors import first_line
from eagle.nn.elementwise import compiled_ops, use_ops, without_recompiling
from eagle.nn.flash import FlashAttention
from eagle.nn.linear import kernels_in
from eagle.nn.weights import Placement
from eagle.targets.hf.probe import logit_error, tolerance
from eagle.targets.llama import LlamaDecoder

_PROMPTS = (7, 2)  # The number of tokens in each row.
_PARENTS = [0, 0, 0, 1, 2]
_DESCRIPTIONS = {
    "fused": "fused layers",
    "flash": "flash-attn",
    "triton": "the Triton kernels",
    "triton attention": "Triton's tree attention",
    "compiled": "torch.compile",
}


def speed_up(decoder: LlamaDecoder, placement: Placement) -> None:
    """Try each path that `placement` asks for. A later path replaces an earlier one of its kind."""
    if placement.precision != "none":
        # Only the fused layers give a token the same logits in every tree. They cannot be compared
        # with torch's either, because rounding the activations magnifies every small difference.
        decoder.fast_paths.append("fused")
        return
    fused, decoder.layers.fused = decoder.layers.fused, None
    paths: dict[str, tuple[object, Callable[[], object]]] = {
        "fused": (fused, lambda: setattr(decoder.layers, "fused", fused)),
        "flash": (placement.flash, lambda: setattr(decoder, "attention", FlashAttention)),
        "triton": (placement.triton, lambda: use_ops(decoder, _triton().TRITON_OPS)),
        "triton attention": (
            placement.triton_attention,
            lambda: setattr(decoder, "attention", _triton().TritonAttention),
        ),
        "compiled": (placement.compile, lambda: _compile(decoder)),
    }
    switches = {name: switch for name, (asked, switch) in paths.items() if asked}
    if not switches:
        return
    reference = _logits(decoder)
    for name, switch_on in switches.items():
        before = decoder.layers.fused, decoder.attention, decoder.ops
        try:
            switch_on()
            error = logit_error(_logits(decoder), reference)
            if error <= tolerance(placement.dtype):
                decoder.fast_paths.append(name)
                continue
            fault = f"its logits are {error:.1%} away from the reference's"
        except Exception as failure:  # Compilers and other projects' kernels fail in many ways.
            fault = first_line(failure)
        decoder.layers.fused, decoder.attention, ops = before
        use_ops(decoder, ops)
        message = "decoding more slowly, without %s: %s"
        logging.getLogger(__name__).warning(message, _DESCRIPTIONS[name], fault)


def fast_paths(decoder: LlamaDecoder) -> list[str]:
    """Name the kernels and fast paths that are switched on, as an answer file records them."""
    return kernels_in(decoder) + decoder.fast_paths


@torch.inference_mode()
def _compile(decoder: LlamaDecoder) -> None:
    """torch compiles a size of 1 apart from the other sizes, so each such case runs once now."""
    fused, decoder.layers.fused = decoder.layers.fused, None
    use_ops(decoder, compiled_ops())
    for rows, count in product((3, 1), (5, 1)):
        tokens = torch.zeros(rows, count, dtype=torch.long, device=decoder.device)
        decoder.prefill(tokens, [count] * rows, decoder.new_cache(rows))
    use_ops(decoder, without_recompiling(compiled_ops()))
    decoder.layers.fused = fused


def _triton() -> ModuleType:
    from eagle.nn import triton_ops

    return triton_ops


@torch.inference_mode()
def _logits(decoder: LlamaDecoder) -> Tensor:
    """Return the logits [n, vocab] of two prompts of different lengths, each with a tree."""
    rows, longest, nodes = len(_PROMPTS), max(_PROMPTS), len(_PARENTS)
    ids = torch.arange(rows * (longest + nodes), device=decoder.device).view(rows, -1)
    prompts, drafts = (ids * 7919 % decoder.vocab_size).split([longest, nodes], 1)
    cache = decoder.new_cache(rows)
    first = decoder.prefill(prompts, _PROMPTS, cache).logits
    tree = Tree.build(drafts, ids.new_tensor([_PARENTS] * rows), drafts >= 0, levels=2)
    return torch.cat([first, decoder.verify(drafts, tree.mask(), cache).logits], 1).flatten(0, 1)
