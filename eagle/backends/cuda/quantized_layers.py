"""Layers whose weights stay quantized on a GPU. Nothing in them waits, so a graph can hold them."""

from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.backends.cuda.kernels import quantized as kernels
from eagle.backends.logit_errors import fault_of
from eagle.errors import first_line
from eagle.nn.linear import PackedLinear
from eagle.nn.quantized.matrix import QuantizedMatrix
from eagle.nn.quantized.tensor import QuantizedTensor

# For more tokens than this, as in a prefill, arithmetic takes longer than reading the weights. It
# is then faster to dequantize one matrix at a time, and to use torch's product.
MAX_KERNEL_TOKENS = 128
_CHECKED_ROWS = 96
_CHECKED_TOKENS = 3


class QuantizedProduct:
    """The `Product` of a quantized matrix [outputs, inputs]."""

    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None) -> None:
        self._matrix = matrix.map_rows(Tensor.contiguous)
        self._bias = bias

    def __call__(self, inputs: Tensor) -> Tensor:
        flat = _in_stored_order(inputs, self._matrix)
        if 0 < len(flat) <= MAX_KERNEL_TOKENS:
            result = kernels.multiply(flat, self._matrix, self._bias)
        else:
            result = F.linear(flat, kernels.dequantize(flat, self._matrix), self._bias)
        return result.view(*inputs.shape[:-1], result.shape[-1])

    def refill(self, weight: Tensor, bias: Tensor | None) -> bool:
        raise NotImplementedError("a quantized checkpoint is never updated")


class QuantizedExperts(nn.Module):
    """One projection of a layer of experts. `Backend.pack_experts` describes its call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        matrices = cast(QuantizedTensor, weight).matrix
        device = matrices.codes.device
        self._matrices = matrices.map_rows(Tensor.contiguous)
        self._bias = None if bias is None else bias.detach().contiguous()
        self._expert_numbers = torch.arange(matrices.shape[0] + 1, device=device)
        self._bounds = torch.zeros_like(self._expert_numbers)

    @property
    def distinct(self) -> Tensor:
        return self._bounds.diff().count_nonzero().float()

    def forward(self, vectors: Tensor, experts: Tensor) -> Tensor:
        sorted_experts, order = experts.flatten().long().sort(stable=True)
        self._bounds.copy_(torch.searchsorted(sorted_experts, self._expert_numbers))
        rows_per_input = experts.shape[1] // vectors.shape[1]
        routing = kernels.Routing(order, self._bounds, rows_per_input)

        inputs = _in_stored_order(vectors, self._matrices)
        outputs = kernels.multiply_by_experts(inputs, self._matrices, self._bias, routing)
        return outputs.view(*experts.shape, -1)


def quantized_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    matrix = cast(QuantizedTensor, weight).matrix
    return PackedLinear(f"{matrix.code_type} as stored", QuantizedProduct(matrix, bias))


def _in_stored_order(inputs: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Return `inputs` as contiguous rows, whose columns are in the order of the matrix's."""
    flat = inputs.reshape(-1, inputs.shape[-1])
    if matrix.column_order is None:
        return flat.contiguous()
    return flat.index_select(1, matrix.column_order)


def kernel_fault(matrix: QuantizedMatrix, dtype: torch.dtype) -> str | None:
    """Multiply by a few rows of `matrix`. Describe any difference from torch's result."""
    sample = matrix.map_rows(lambda tensor: tensor.flatten(0, -2)[:_CHECKED_ROWS])
    sample = replace(sample, column_order=None)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(_CHECKED_TOKENS, sample.shape[1], generator=generator)
    inputs = inputs.to(sample.codes.device, dtype)
    expected = F.linear(inputs, sample.dequantize(dtype))
    if not expected.any():  # An error cannot be measured against nothing but zeros.
        return None
    try:
        result = QuantizedProduct(sample, bias=None)(inputs)
    except Exception as error:  # A compiler may raise any error.
        return first_line(error)
    return fault_of(result, expected, dtype)
