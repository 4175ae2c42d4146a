"""CPU matrix products that are fast for a few tokens.

With torch's default CPU kernels, a second token nearly doubles the time of a product, so
speculation gains nothing. With weights that are *packed*, or rearranged once into the layout that a
kernel reads fastest, a few tokens cost little more than one.

There are three kernels, which all compute in float32. "panels" is written in this package, and
needs numba. "fbgemm" and "onednn" come with torch, and are used where numba does not work.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.reference.backend import plain_linear
from eagle.nn.linear import PackedLinear, Product
from eagle.nn.quantized.tensor import dequantized, matrix_of
from eagle.options import Precision

CPU_KERNELS = ("panels", "fbgemm", "onednn")  # The fastest comes first.
_ONEDNN_TOKENS = 4  # oneDNN chooses its layout of the weights for this many tokens.

_Multiply = Callable[[Tensor], Tensor]


def frozen_linear(
    weight: Tensor,
    bias: Tensor | None,
    kernels: Sequence[str] = CPU_KERNELS,
    dtype: torch.dtype | None = None,
) -> PackedLinear:
    """Pack a layer for the first of `kernels` that works here and keeps the weights exact.

    If none does, torch's plain product is used. The layer computes in `dtype`, which by default is
    the type of `weight`.
    """
    if dtype is None:
        dtype = weight.dtype
    weight = dequantized(weight.detach())
    kernel = next((kernel for kernel in kernels if _suits(kernel, weight, dtype)), None)
    if kernel is None:
        return plain_linear(weight, bias, dtype)

    if bias is not None:
        bias = bias.detach().to(dtype)
    if kernel == "panels":
        return PackedLinear(kernel, _panels(weight, bias))
    return PackedLinear(kernel, _PackedByTorch(kernel, weight, bias))


def quantized_linear(weight: Tensor, bias: Tensor | None, precision: Precision) -> PackedLinear:
    """Pack a layer in `precision`, which is "int8" or "int4", rounding its weights if necessary."""
    from eagle.backends.cpu.kernels.kept_integers import KeptPanels, fits_in_panels
    from eagle.backends.cpu.kernels.quantized import QuantizedPanels

    bits = int(precision.removeprefix("int"))
    matrix = matrix_of(weight)
    if matrix and fits_in_panels(matrix, bits):
        return PackedLinear(f"int{matrix.bits} as stored", KeptPanels(weight, matrix, bias))
    return PackedLinear(precision, QuantizedPanels(weight, bias, bits))


def rounded_linear(weight: Tensor) -> PackedLinear:
    """Pack a layer with its weights rounded to int8, with one scale for each row.

    If the "panels" kernel cannot be used, the weights are packed without rounding.
    """
    if not _suits("panels", weight, weight.dtype):
        return frozen_linear(weight, None)
    from eagle.backends.cpu.kernels.matmul import RowScaledPanels

    return PackedLinear("panels", RowScaledPanels(weight))


def compiled_kernels_work() -> bool:
    """Return whether numba can compile and run this package's kernels on this machine."""
    return _works("panels")


def _panels(weight: Tensor, bias: Tensor | None) -> Product:
    from eagle.backends.cpu.kernels.matmul import Panels

    return Panels(weight, bias)


class _PackedByTorch:
    """A product on "fbgemm" or "onednn". Neither can overwrite the weights that it has packed."""

    def __init__(self, kernel: str, weight: Tensor, bias: Tensor | None) -> None:
        self._kernel = kernel
        self._multiply = _KERNELS[kernel](weight.float(), bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        if bias is not None:
            bias = bias.to(torch.float32, copy=True)
        weight = weight.to(torch.float32, copy=True)
        if _suits(self._kernel, weight, torch.float32):
            self._multiply = _KERNELS[self._kernel](weight, bias)
            return False
        self._multiply = frozen_linear(weight, bias, kernels=["onednn"])
        return True


def _fbgemm(weight: Tensor, bias: Tensor | None) -> _Multiply:
    """Store float16 weights, which halves memory traffic, but compute in float32 (x86 only)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its quantized namespace is deprecated.
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> _Multiply:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ONEDNN_TOKENS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    # The last three arguments say that no activation follows the product.
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


_KERNELS: dict[str, Callable[[Tensor, Tensor | None], _Multiply]] = {
    "panels": _panels,
    "fbgemm": _fbgemm,
    "onednn": _onednn,
}


def _suits(kernel: str, weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a kernel can multiply by `weight` in `dtype`, without rounding the weight."""
    if not weight.is_cpu or dtype != torch.float32 or not _works(kernel):
        return False
    if kernel == "fbgemm":
        return torch.equal(weight.half().float(), weight.float())
    return True


@cache
def _works(kernel: str) -> bool:
    """Return whether a kernel computes a small matrix product correctly.

    "panels" fails if numba does, and some builds of torch lack "fbgemm" or "onednn".
    """
    weight = torch.arange(128.0).view(16, 8) / 64 - 1  # float16 holds these numbers exactly.
    bias = weight[:, 0].clone()
    inputs = weight[None, :3] / 3
    try:
        result = _KERNELS[kernel](weight, bias)(inputs)
    except (AttributeError, ImportError, RuntimeError):
        return False
    return torch.allclose(result, F.linear(inputs, weight, bias), atol=1e-5)
