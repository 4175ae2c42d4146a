"""Turn on a decoder's optimized kernels, or *fast paths*, if they give plain torch's logits.

The paths are tried in turn on a small input. Each path that passes stays on while the later paths
are tried. A path that changes the logits or raises an error is switched off again, with a warning.
`decoder.fast_paths` then names exactly the paths in use, which is what an answer file records.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from eagle.backends.interface import Backend, FastPath, TunableDecoder
from eagle.backends.logit_errors import fault_of, with_fixed_experts
from eagle.core.target import ForwardBatch
from eagle.core.tree import Tree
from eagle.errors import first_line, require

_PROMPT_LENGTHS = (7, 2)  # The check runs a batch with one prompt of each of these lengths.
# The parent of each node in the check's tree. If more nodes are asked for, they become children of
# the root.
_PARENTS = [0, 0, 0, 1, 2]
_TREE_LEVELS = 2
_TOKEN_STRIDE = 7919  # Multiplying by this prime spreads the check's tokens over the vocabulary.


def speed_up(
    decoder: TunableDecoder, backend: Backend, dtype: torch.dtype, *, is_quantized: bool = False
) -> None:
    """Try each of the back end's fast paths on a decoder in `dtype`, and keep those that pass."""
    paths = backend.fast_paths(decoder)
    if not paths:
        return
    is_fused = decoder.fused is not None
    decoder.fused = None  # The reference logits must come from the plain layers.
    check = _SelfCheck(decoder, backend, dtype, is_fused=is_fused, is_quantized=is_quantized)

    for path in paths:
        fault = _try_path(decoder, path, check)
        if fault is None:
            still_used = [name for name in decoder.fast_paths if name != path.replaces]
            decoder.fast_paths = [*still_used, path.name]
            continue
        # A quantized model cannot do without the "fused" path. On any other path, a token's logits
        # could depend on the tree that it is verified in.
        is_required = is_quantized and path.name == "fused"
        require(not is_required, f"--quantize needs fused layers, but {fault}")
        # This warns that the decoder will run without the path, and records why.
        decoder.step_downs.add(without=path.description, cause=fault)


def fault_after_rounding(
    decoder: TunableDecoder, backend: Backend, start_rounding: Callable[[], None]
) -> str | None:
    """Call `start_rounding`, which makes the decoder round some of its numbers to bfloat16.

    Describe the fault if the logits then change by more than that rounding explains.
    """
    is_fused = decoder.fused is not None
    check = _SelfCheck(decoder, backend, torch.bfloat16, is_fused=is_fused, is_quantized=True)
    start_rounding()
    return check.fault()


def _try_path(decoder: TunableDecoder, path: FastPath, check: "_SelfCheck") -> str | None:
    """Switch a path on. If it fails the check, switch it off again, and return its fault."""
    previous_program = decoder.fused
    previous_attention = decoder.attention
    previous_ops = decoder.ops
    try:
        path.switch_on(decoder)
        fault = check.fault()
    except Exception as error:  # Compilers and other projects' kernels fail in many ways.
        fault = first_line(error)

    if fault is not None:
        decoder.fused = previous_program
        decoder.attention = previous_attention
        decoder.use_ops(previous_ops)
    return fault


class _SelfCheck:
    """Keeps a decoder's logits from before any fast path, and compares later logits with them.

    In a mixture of experts, a path that only rounds differently may send a token to another expert,
    which would look like a fault. So the routers' choices are held fixed. That is impossible if the
    forward pass is *fused* into one compiled program, because the routing is compiled in. So if a
    fused program fails, it is retried with different tokens, and passes if the retry does. One
    retry is enough, because the program computes in float32, where two experts rarely tie.
    """

    def __init__(
        self,
        decoder: TunableDecoder,
        backend: Backend,
        dtype: torch.dtype,
        *,
        is_fused: bool,
        is_quantized: bool,
    ) -> None:
        self._decoder = decoder
        self._dtype = dtype
        self._is_quantized = is_quantized
        self._tree_nodes = backend.hardware.self_check_nodes
        # Rounding alone may send a token to another expert, which would look like a fault. So the
        # routing is pinned. A fused program's routing cannot be pinned, so it gets a second try.
        self._pins_routing = decoder.may_have_experts and not is_fused
        trials = 2 if decoder.may_have_experts and is_fused else 1
        self._references = [self._logits(trial) for trial in range(trials)]

    def fault(self) -> str | None:
        """Describe how the decoder's logits differ from the reference's, or return None.

        Each trial uses different tokens. A single trial that agrees is enough, because a trial
        can fail by chance if two experts nearly tie. If all fail, the last fault is returned.
        """
        for trial, reference in enumerate(self._references):
            logits = self._logits(trial)
            fault = fault_of(logits, reference, self._dtype, is_quantized=self._is_quantized)
            if fault is None:
                break
        return fault

    def _logits(self, trial: int) -> Tensor:
        with with_fixed_experts() if self._pins_routing else nullcontext():
            return _trial_logits(self._decoder, self._tree_nodes, trial)


@torch.inference_mode()
def _trial_logits(decoder: TunableDecoder, nodes: int, trial: int) -> Tensor:
    """Prefill two prompts of different lengths, and verify a tree of `nodes` nodes after each.

    Return the logits of both passes as [tokens, vocab]. The input tokens vary with `trial`.
    """
    rows = len(_PROMPT_LENGTHS)
    longest = max(_PROMPT_LENGTHS)
    counter = torch.arange(rows * (longest + nodes), device=decoder.device).view(rows, -1)
    tokens = (counter * _TOKEN_STRIDE + trial) % decoder.vocab_size
    prompts, drafts = tokens.split([longest, nodes], 1)

    cache = decoder.new_cache(rows)
    prefill = decoder.forward(ForwardBatch(tokens=prompts, cache=cache, counts=_PROMPT_LENGTHS))

    parents = _PARENTS + [0] * (nodes - len(_PARENTS))
    is_valid = torch.ones_like(drafts, dtype=torch.bool)
    tree = Tree.build(drafts, tokens.new_tensor([parents] * rows), is_valid, levels=_TREE_LEVELS)
    verified = decoder.forward(ForwardBatch(tokens=drafts, cache=cache, mask=tree.mask()))
    return torch.cat([prefill.logits, verified.logits], 1).flatten(0, 1)
