"""A tensor that looks like a matrix of floats, but whose weights are still quantized.

A loader renames tensors, joins the projections of a layer, and stacks its experts. Ours and
transformers' both do that with ordinary torch operations. A `QuantizedTensor` passes through them
unchanged in size, so that the back end at the end still finds the checkpoint's own codes.

There is one rule. An operation that only moves whole rows gives another `QuantizedTensor`. Any
other operation works on the dequantized weights, so it is slower but never wrong.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from eagle.nn.quantized.matrix import QuantizedMatrix, join

aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A `QuantizedMatrix` that behaves like its weights in the tensor's dtype. It is read-only."""

    matrix: QuantizedMatrix
    is_transposed: bool
    """Whether the tensor's last two axes are the matrix's in reverse order."""

    @staticmethod
    def __new__(
        cls: type["QuantizedTensor"],
        matrix: QuantizedMatrix,
        dtype: torch.dtype = torch.float32,
        is_transposed: bool = False,
    ) -> "QuantizedTensor":
        *stack, rows, columns = matrix.shape
        shape = (*stack, columns, rows) if is_transposed else matrix.shape
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrix.codes.device)
        tensor.matrix = matrix
        tensor.is_transposed = is_transposed
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.matrix.code_type}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """torch calls this in place of every low-level operation that has such a tensor."""
        kwargs = kwargs or {}
        if operation._schema.is_mutable and isinstance(args[0], cls):
            raise TypeError(f"a quantized weight cannot be changed in place, as {operation} would")

        # In inference mode, torch hands over operations like `flatten` whole, and not as the
        # simpler operations that they consist of.
        result = operation.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result

        # A view must be an inference tensor exactly if its base is one.
        with torch.inference_mode(args[0].is_inference()) if operation.is_view else nullcontext():
            keep_quantized = _KEEPING_QUANTIZED.get(operation)
            result = keep_quantized(*args, **kwargs) if keep_quantized else None
            if result is not None:
                return result
            args, kwargs = tree_map_only(cls, dequantized, (args, kwargs))
            return operation(*args, **kwargs)


def dequantized(tensor: Tensor) -> Tensor:
    """Return `tensor` as an ordinary tensor. One that is ordinary already is not copied."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    weights = tensor.matrix.dequantize(tensor.dtype)
    return weights.mT.contiguous() if tensor.is_transposed else weights


def matrix_of(weight: Tensor) -> QuantizedMatrix | None:
    """Return the quantized form of `weight`, if it has one whose groups lie along the last axis."""
    if isinstance(weight, QuantizedTensor) and not weight.is_transposed:
        return weight.matrix
    return None


# Each function below carries out an operation without dequantizing, or returns None if it cannot.


def _unchanged(tensor: QuantizedTensor, **options: Any) -> Tensor:
    return QuantizedTensor(tensor.matrix, tensor.dtype, tensor.is_transposed)


def _converted(
    tensor: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **options: Any,
) -> Tensor | None:
    dtype = dtype or tensor.dtype
    if not dtype.is_floating_point:
        return None
    matrix = tensor.matrix.to(device or tensor.device)
    return QuantizedTensor(matrix, dtype, tensor.is_transposed)


def _transposed(tensor: QuantizedTensor, first_axis: int = 0, second_axis: int = 1) -> Any:
    axes = {first_axis % tensor.dim(), second_axis % tensor.dim()}
    if axes != {tensor.dim() - 2, tensor.dim() - 1}:
        return None
    return QuantizedTensor(tensor.matrix, tensor.dtype, not tensor.is_transposed)


def _permuted(tensor: QuantizedTensor, axes: list[int]) -> Any:
    return _transposed(tensor) if list(axes) == [1, 0] else None


def _with_rows(tensor: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor | None:
    matrix = matrix_of(tensor)
    return QuantizedTensor(matrix.map_rows(move), tensor.dtype) if matrix else None


def _sliced(tensor: Tensor, axis: int = 0, *bounds: int | None) -> Tensor | None:
    if axis % tensor.dim() == tensor.dim() - 1:
        return None
    return _with_rows(tensor, lambda part: aten.slice(part, axis, *bounds))


def _indexed(tensor: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    if len(indices) > 1 or indices[0] is None or indices[0].dim() != 1:
        return None
    return _with_rows(tensor, lambda part: part[indices[0]])


def _reshaped(tensor: Tensor, shape: list[int]) -> Tensor | None:
    if len(shape) < 2 or shape[-1] != tensor.shape[-1]:
        return None
    return _with_rows(tensor, lambda part: part.reshape(*shape[:-1], part.shape[-1]))


def _joined(tensors: list[Tensor], combine: Callable[[list[Tensor]], Tensor]) -> Tensor | None:
    matrices = [matrix for tensor in tensors if (matrix := matrix_of(tensor))]
    if len(matrices) < len(tensors):
        return None
    joined = join(matrices, combine)
    return QuantizedTensor(joined, tensors[0].dtype) if joined else None


def _concatenated(tensors: list[Tensor], axis: int = 0) -> Tensor | None:
    if axis % tensors[0].dim() == tensors[0].dim() - 1:
        return None
    return _joined(tensors, lambda parts: torch.cat(parts, axis))


def _stacked(tensors: list[Tensor], axis: int = 0) -> Tensor | None:
    return _joined(tensors, torch.stack) if axis == 0 else None


_KEEPING_QUANTIZED: dict[Any, Callable[..., Tensor | None]] = {
    aten.alias.default: _unchanged,
    aten.detach.default: _unchanged,
    aten.clone.default: _unchanged,  # Nothing can change the codes, so a copy may share them.
    aten._to_copy.default: _converted,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten.slice.Tensor: _sliced,
    aten.index.Tensor: _indexed,
    aten.view.default: _reshaped,
    aten.cat.default: _concatenated,
    aten.stack.default: _stacked,
}
