"""Turn on a decoder's fast paths, each only if it gives the reference's logits on a small input."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eagle._errors import first_line
from eagle.core._tree import Tree
from eagle.decoders._llama import LlamaDecoder
from eagle.decoders._probe import logit_error, tolerance
from eagle.nn._cache import CachedAttention
from eagle.nn._flash import FlashAttention
from eagle.nn._linear import kernels_in
from eagle.nn._small_ops import PLAIN_OPS, compiled_ops, use_ops
from eagle.nn._weights import Placement

_PROMPTS = (7, 2)  # tokens in each row
_PARENTS = [0, 0, 0, 1, 2]


def speed_up(decoder: LlamaDecoder, placement: Placement) -> None:
    paths: dict[str, Callable[[bool], object]] = {}
    if fused := decoder.layers.fused:
        paths["fused layers"] = lambda on: setattr(decoder.layers, "fused", fused if on else None)
    if placement.flash:
        paths["flash-attn"] = partial(_use_flash, decoder)
    if placement.compile:
        paths["torch.compile"] = lambda on: use_ops(decoder, compiled_ops() if on else PLAIN_OPS)
    if not paths:
        return
    for turn in paths.values():
        turn(False)
    reference = _logits(decoder)
    for name, turn in paths.items():
        try:
            turn(True)
            error = logit_error(_logits(decoder), reference)
            if error <= tolerance(placement.dtype):
                continue
            fault = f"its logits are {error:.1%} off the reference's"
        except Exception as failure:  # compilers and foreign kernels fail in any way
            fault = first_line(failure)
        turn(False)
        logging.getLogger(__name__).warning("decoding more slowly, without %s: %s", name, fault)


def fast_paths(decoder: LlamaDecoder) -> list[str]:
    """Those in use, as an answer file records them."""
    in_use = {
        "fused": decoder.layers.fused,
        "flash": decoder.attention is FlashAttention,
        "compiled": decoder.ops is not PLAIN_OPS,
    }
    return kernels_in(decoder) + [name for name, used in in_use.items() if used]


def _use_flash(decoder: LlamaDecoder, on: bool) -> None:
    decoder.attention = FlashAttention if on else CachedAttention


@torch.inference_mode()
def _logits(decoder: LlamaDecoder) -> Tensor:
    """[n, vocab] of two unequal prompts, and of a tree after each."""
    rows, longest, nodes = len(_PROMPTS), max(_PROMPTS), len(_PARENTS)
    ids = torch.arange(rows * (longest + nodes), device=decoder.device).view(rows, -1)
    prompts, drafts = (ids * 7919 % decoder.vocab_size).split([longest, nodes], 1)
    cache = decoder.new_cache(rows, longest + nodes)
    first = decoder.prefill(prompts, _PROMPTS, cache).logits
    tree = Tree.build(drafts, ids.new_tensor([_PARENTS] * rows), drafts >= 0, levels=2)
    return torch.cat([first, decoder.verify(drafts, tree.block(), cache).logits], 1).flatten(0, 1)
