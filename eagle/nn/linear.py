"""Fused projections, and CPU matrix products that are fast for a few tokens.

With torch's default CPU kernels, a second token nearly doubles the time of a product, so
speculation gains nothing. With packed weights, a few tokens cost little more than one.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.options import Precision

Product = Callable[[Tensor], Tensor]

CPU_KERNELS = ("panels", "fbgemm", "onednn")  # The fastest comes first.


class FusedLinear(nn.Linear):
    """Several projections of one input. `parts` gives their checkpoint names and widths."""

    def __init__(self, in_features: int, parts: dict[str, int], *, bias: bool) -> None:
        super().__init__(in_features, sum(parts.values()), bias=bias)
        self.parts = parts


class PackedLinear(nn.Module):
    """A frozen linear layer whose weights live in a kernel's own layout."""

    def __init__(self, kernel: str, product: Product) -> None:
        super().__init__()
        self.kernel = kernel
        self.product = product

    @property
    def is_compiled(self) -> bool:
        """Whether it can be a step of a compiled program."""
        return hasattr(self.product, "add_to")

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs)


def frozen_linear(
    weight: Tensor, bias: Tensor | None, kernels: Sequence[str], dtype: torch.dtype | None = None
) -> PackedLinear:
    """Use the first of `kernels` that works on this machine and does not round these weights.

    The layer computes in `dtype`. Our own kernel takes narrower weights without widening them.
    """
    dtype, weight = dtype or weight.dtype, weight.detach()
    kernel = next((kernel for kernel in kernels if _suits(kernel, weight, dtype)), "plain")
    bias = None if bias is None else bias.detach().to(dtype)
    return PackedLinear(
        kernel, _KERNELS[kernel](weight if kernel == "panels" else weight.to(dtype), bias)
    )


def quantized_linear(weight: Tensor, bias: Tensor | None, precision: Precision) -> PackedLinear:
    from eagle.backends.cpu.kernels.quantized import QuantizedPanels

    return PackedLinear(
        precision, QuantizedPanels(weight, bias, int(precision.removeprefix("int")))
    )


def can_quantize() -> bool:
    return _works("panels")


def rounded_linear(weight: Tensor, kernels: Sequence[str]) -> PackedLinear:
    """Round each row to eight bits, if a kernel supports that. Only drafters may use this."""
    if "panels" not in kernels or not _suits("panels", weight, weight.dtype):
        return frozen_linear(weight, None, kernels)
    from eagle.backends.cpu.kernels.matmul import Panels

    scales = weight.abs().amax(1).clamp_(min=1e-30) / 127
    product = Panels((weight / scales[:, None]).round_().to(torch.int8), None)
    return PackedLinear("panels", lambda inputs: product(inputs).mul_(scales))


def kernels_in(module: nn.Module) -> list[str]:
    return sorted({part.kernel for part in module.modules() if isinstance(part, PackedLinear)})


def _panels(weight: Tensor, bias: Tensor | None) -> Product:
    from eagle.backends.cpu.kernels.matmul import Panels

    return Panels(weight, bias)


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """Store float16 and compute in float32, which halves the memory traffic. It needs x86."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its quantized namespace is deprecated.
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 4)  # It is tuned for 4 tokens.
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


def _plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda inputs: F.linear(inputs, weight, bias)


_KERNELS = {"panels": _panels, "fbgemm": _fbgemm, "onednn": _onednn, "plain": _plain}


def _suits(kernel: str, weight: Tensor, dtype: torch.dtype) -> bool:
    if weight.device.type != "cpu" or dtype != torch.float32 or not _works(kernel):
        return False
    return kernel != "fbgemm" or torch.equal(weight.half().float(), weight.float())


@cache
def _works(kernel: str) -> bool:
    """Try a kernel. Ours needs numba, and torch's are missing from some builds."""
    weight = torch.arange(128.0).view(16, 8) / 64 - 1
    bias, inputs = weight[:, 0].clone(), weight[None, :3] / 3
    try:
        result = _KERNELS[kernel](weight, bias)(inputs)
    except (AttributeError, ImportError, RuntimeError):
        return False
    return torch.allclose(result, F.linear(inputs, weight, bias), atol=1e-5)
