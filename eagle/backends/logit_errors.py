"""Compare two computations of a model's logits, and tell a real fault from mere rounding.

A token's error is the norm of the difference between its two vectors of logits, divided by the
spread of the reference's logits around their mean.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

HALF_TYPES = (torch.float16, torch.bfloat16)
# An error below this never counts as a fault. Rounding in float32 is a hundred times smaller.
MIN_TOLERANCE = 3e-4
_TOLERATED_EPSILONS = 16  # In half precision, the tolerance is this many of the dtype's epsilons.


def fault_of(
    logits: Tensor, reference: Tensor, dtype: torch.dtype, *, is_quantized: bool = False
) -> str | None:
    """Describe how far `logits` [tokens, vocab] are from `reference`.

    Return None if rounding explains the difference.

    A quantized model rounds its activations, which magnifies every small difference and may send a
    token to another expert. So for such a model the median error is judged, not the largest, and
    the tolerance for bfloat16 applies whatever `dtype` is.
    """
    errors = _errors_by_token(logits, reference)
    error = float(errors.median() if is_quantized else errors.max())
    if error <= _tolerance(torch.bfloat16 if is_quantized else dtype):
        return None
    return f"its logits are {error:.1%} away from the reference's"


def logit_error(logits: Tensor, reference: Tensor) -> float:
    """Return the largest error among the tokens of `logits` [tokens, vocab]."""
    return float(_errors_by_token(logits, reference).max())


def _tolerance(dtype: torch.dtype) -> float:
    return max(MIN_TOLERANCE, _TOLERATED_EPSILONS * torch.finfo(dtype).eps)


def _errors_by_token(logits: Tensor, reference: Tensor) -> Tensor:
    """Return each token's error, as [tokens]. A token whose error is NaN gets an infinite one."""
    logits = logits.float()
    reference = reference.float()
    spread = (reference - reference.mean(1, keepdim=True)).norm(dim=1)
    return ((logits - reference).norm(dim=1) / spread).nan_to_num(torch.inf)


def with_fixed_experts() -> AbstractContextManager[object]:
    """Return a context within which every router sends every token to its first experts.

    If two experts nearly tie for a token, any change of rounding can change which expert is chosen.
    The token's logits then change as much as they would under a wrong attention mask. In half
    precision that happens to some token in almost every deep model. With the experts fixed, the
    logits are a smooth function of the inputs again, so a check can use a tight tolerance for every
    token.
    """
    return _FirstEntriesAsTopK()


class _FirstEntriesAsTopK(TorchFunctionMode):
    """Makes `topk` of a floating-point tensor return its first k entries.

    Routers choose their experts with `topk`. This package's own layers apply `topk` only to
    integers, so they are not affected.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if func in (torch.topk, Tensor.topk) and args and args[0].is_floating_point():
            return _first_entries(*args, **kwargs)
        return func(*args, **kwargs)


def _first_entries(scores: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    """Stand in for `topk`, but return the first `k` entries along `dim`, whatever their scores.

    A router that calls this always picks the same experts, so both computations route alike.
    """
    values = scores.narrow(dim, 0, k).clone()
    indices = torch.ones_like(values, dtype=torch.long).cumsum(dim) - 1
    return torch.return_types.topk((values, indices))


def with_float32_arithmetic() -> AbstractContextManager[object]:
    """Return a context within which a model in half precision computes in float32.

    Each weight is converted to float32 only for the operation that reads it, so memory never holds
    a second copy of the model. The model's cache must be made within the context too.
    """
    return _Widening()


class _Widening(TorchDispatchMode):
    """Converts each operator's half-precision arguments to float32.

    View operators are left alone, because their result must share its input's memory.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        # ATen counts `to` as a view operator, but it may convert to half precision.
        if not func.is_view or func.overloadpacket is torch.ops.aten.to:
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **kwargs)


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.dtype in HALF_TYPES:
        return argument.float()
    if isinstance(argument, torch.dtype) and argument in HALF_TYPES:
        return torch.float32
    return argument
