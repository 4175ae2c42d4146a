"""The back end that uses nothing but torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.graph_capture import Capture
from eagle.backends.interface import Backend, FastPath, TreeTrial, TunableDecoder
from eagle.backends.reference.compiling import TORCH_COMPILE
from eagle.core.step_downs import StepDowns
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps
from eagle.errors import Unsupported, require
from eagle.nn.linear import PackedLinear
from eagle.nn.quantized.tensor import dequantized
from eagle.nn.ranges import RangeAttention
from eagle.options import Precision


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    """Runs every model through the plain definitions, with torch's own kernels."""

    torch_compile: bool = False
    """Whether to pass the layers' elementwise operations through `torch.compile`."""

    is_plain = True

    def pack_linear(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: Precision
    ) -> PackedLinear:
        require(precision == "none", f"this back end has no {precision} kernels", Unsupported)
        return plain_linear(weight, bias, dtype)

    def pack_rounded(self, weight: Tensor) -> PackedLinear:
        return self.pack_linear(weight, bias=None, dtype=weight.dtype, precision="none")

    def fast_paths(self, decoder: TunableDecoder) -> list[FastPath]:
        return [TORCH_COMPILE] if self.torch_compile and decoder.has_elementwise_ops else []

    def promised_paths(self, *, has_elementwise_ops: bool) -> set[str]:
        return set()

    def checked_tree_ops(self, trial: TreeTrial) -> tuple[TreeOps, StepDowns]:
        return PLAIN_TREE_OPS, StepDowns("the drafter")

    def new_graph_capture(self) -> Capture | None:
        return None

    def new_training_attention(self) -> RangeAttention:
        return self.hardware.tiled_attention


def plain_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> PackedLinear:
    """Return a frozen layer that calls torch's own matrix product in `dtype`."""
    weight = dequantized(weight.detach().to(dtype))
    if bias is not None:
        bias = bias.detach().to(dtype)
    return PackedLinear("plain", _PlainProduct(weight, bias))


class _PlainProduct(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        self.weight.copy_(weight)
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias)
        return False
