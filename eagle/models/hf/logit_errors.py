"""Compare two ways of computing a model's logits, so that a fault shows and rounding does not."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from eagle.backends.cuda.flash import HALF_TYPES

FINEST_ERROR = 3e-4  # A relative error. Rounding in float32 is a hundred times smaller.
_EPSILONS = 16  # A less precise type may be off by this many of its epsilons.


def fault_of(
    ours: Tensor, theirs: Tensor, dtype: torch.dtype, *, is_quantized: bool = False
) -> str | None:
    """Say how logits [n, vocab] are wrong, if they are.

    Rounding a quantized model's activations magnifies every small difference, and may send a token
    to another expert. So it gets the bound of half precision, for its median token.
    """
    errors = _errors(ours, theirs)
    error = float(errors.median() if is_quantized else errors.max())
    if error <= tolerance(torch.bfloat16 if is_quantized else dtype):
        return None
    return f"its logits are {error:.1%} away from the reference's"


def tolerance(dtype: torch.dtype) -> float:
    return max(FINEST_ERROR, _EPSILONS * torch.finfo(dtype).eps)


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest difference of logits [n, vocab], relative to the spread of `theirs`."""
    return float(_errors(ours, theirs).max())


def with_fixed_experts() -> AbstractContextManager[object]:
    """Within this context, every router sends every token to its first experts.

    A token whose experts nearly tie goes to another one after any change of rounding, and its
    logits then differ as much as a wrong mask would make them. In half precision that happens to
    some token in almost every deep model. With the choice fixed, the logits are a smooth function
    of the inputs again, so a check can hold every token to the bound of rounding.
    """
    return _FirstEntriesAsTopK()


class _FirstEntriesAsTopK(TorchFunctionMode):
    """Routers choose with `topk`. Our own code applies it only to integers, which stay exact."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.topk, Tensor.topk) and args and args[0].is_floating_point():
            return _first_entries(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _first_entries(scores: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    values = scores.narrow(dim, 0, k).clone()
    indices = torch.ones_like(values, dtype=torch.long).cumsum(dim) - 1
    return torch.return_types.topk((values, indices))


def with_float32_arithmetic() -> AbstractContextManager[object]:
    """Within this context, a model in half precision computes in float32.

    Each weight is widened only for the operation that reads it, so the model is never held twice.
    A cache must be made within the context too.
    """
    return _Widening()


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A view reads no numbers. ATen counts `to` as a view, although it may convert them.
        if not func.is_view or func.overloadpacket is torch.ops.aten.to:
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.dtype in HALF_TYPES:
        return argument.float()
    if isinstance(argument, torch.dtype) and argument in HALF_TYPES:
        return torch.float32
    return argument


def _errors(ours: Tensor, theirs: Tensor) -> Tensor:
    ours = ours.float()
    theirs = theirs.float()
    spread = (theirs - theirs.mean(1, keepdim=True)).norm(dim=1)
    return ((ours - theirs).norm(dim=1) / spread).nan_to_num(torch.inf)
