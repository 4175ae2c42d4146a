"""The fast path of `--compile`, which passes the elementwise operations through `torch.compile`."""

import itertools
from functools import cache

import torch

from eagle.backends.interface import FastPath, TunableDecoder
from eagle.core.target import ForwardBatch
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps
from eagle.utils.progress import stage

# torch compiles separate code for an axis of size 1. So the warm-up runs each axis with a size of 1
# and with a larger size.
_WARM_UP_ROWS = (3, 1)
_WARM_UP_TOKENS = (5, 1)


@cache
def compiled_ops() -> ElementwiseOps:
    """Return the plain operations under `torch.compile`. All models share their compiled code."""
    return ElementwiseOps._make(torch.compile(operation, dynamic=True) for operation in PLAIN_OPS)


def _without_recompiling(ops: ElementwiseOps) -> ElementwiseOps:
    """Make `ops` run eagerly on inputs that would need recompiling, which would stall decoding."""
    eager_on_recompile = torch.compiler.set_stance("eager_on_recompile")
    return ElementwiseOps._make(eager_on_recompile(operation) for operation in ops)


@torch.inference_mode()
def _compile_ops(decoder: TunableDecoder) -> None:
    """Give a decoder the compiled operations, and run a few input shapes to compile them now."""
    program = decoder.fused
    decoder.fused = None  # A fused program would bypass the operations.
    decoder.use_ops(compiled_ops())
    with stage("running torch.compile"):
        for rows, count in itertools.product(_WARM_UP_ROWS, _WARM_UP_TOKENS):
            tokens = torch.zeros(rows, count, dtype=torch.long, device=decoder.device)
            cache = decoder.new_cache(rows)
            decoder.forward(ForwardBatch(tokens=tokens, cache=cache, counts=[count] * rows))

    decoder.use_ops(_without_recompiling(compiled_ops()))
    decoder.fused = program


TORCH_COMPILE = FastPath("compiled", "torch.compile", _compile_ops, replaces="triton")
