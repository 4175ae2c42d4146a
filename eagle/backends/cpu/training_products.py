"""Send training's float32 matrix products to oneDNN on the CPUs where that is faster.

torch multiplies float32 matrices with Intel's MKL, which uses AVX-512 only on Intel's CPUs. oneDNN
also comes with torch, and uses it on AMD's too, which makes it about twice as fast there. Matrix
products take most of a training step.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# A product with fewer multiplications than this is not worth the time that oneDNN takes to plan it.
_MIN_MULTIPLICATIONS = 2**24
# `OneDnnProducts` looks at every operation. A narrower head loses more by that than it gains.
MIN_HIDDEN_SIZE = 128


@cache
def is_onednn_faster() -> bool:
    """Say whether this is an AMD CPU with AVX-512, and torch has oneDNN."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and torch.backends.mkldnn.is_available():
        with suppress(OSError):
            return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


class OneDnnProducts(TorchDispatchMode):
    """A context in which oneDNN computes the large float32 products, also in the backward pass."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is aten.mm.default and _suits_onednn(*args):
            left, right = args
            return _linear(left, right.T, bias=None)
        if func is aten.addmm.default and not kwargs:
            bias, left, right = args
            if bias.shape == right.shape[1:] and _suits_onednn(left, right):
                return _linear(left, right.T, bias.contiguous())
        return func(*args, **(kwargs or {}))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[-1] >= _MIN_MULTIPLICATIONS
    are_ordinary = type(left) is Tensor and left.is_cpu and left.layout == right.layout
    is_dense_float32 = left.dtype == right.dtype == torch.float32 and left.layout == torch.strided
    return is_large and are_ordinary and is_dense_float32


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias`."""
    # oneDNN is fast only on a matrix that is contiguous, either as it is or when it is transposed.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    # The last three arguments say that no activation follows the product.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
