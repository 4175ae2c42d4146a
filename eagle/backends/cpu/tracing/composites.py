"""Rewrite torch's complex operations as the simple ones that a traced program has.

A program has only arithmetic, `eq`, `lt`, `where`, a few functions such as `sigmoid`, and `sum`,
`topk`, `gather` and `scatter`. torch has its own table of rewritings, `torch._decomp`. An entry of
that table is used if it leads to those simple operations with no extra work. This file rewrites the
remaining operations, for which torch's table fails in one of these ways:

- It has no entry, as for `bmm`, `index` and `rms_norm`.
- It treats the operation as primitive, as for `cat`, `gt`, `neg`, `rsqrt`, `tanh` and a cube.
- It leads to an operation that a program lacks, as `softmax` leads to `amax` and `clamp` to
  `isnan`.
- It adds work for every token, as for `addcmul`, `relu` and GELU's approximation.
- It imports torch's compiler, which would slow the start of every run, as for `mean` and `silu`.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from eagle.errors import Unsupported, require

aten = torch.ops.aten

_TORCH_DECOMPOSITIONS = get_decompositions(
    [
        aten.clamp_max,
        aten.clamp_min,
        aten.masked_fill,
        aten.rsub,
        aten.softplus,
        aten.stack,
        aten.zero,
    ]
)
_GELU_CUBIC_FACTOR = 0.044715


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """Return a function that computes an ATen `operation` from simpler operations, or None."""
    if operation in _TORCH_DECOMPOSITIONS:
        return _TORCH_DECOMPOSITIONS[operation]
    return _OWN_DECOMPOSITIONS.get(operation.overloadpacket.__name__)


def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Convert a tensor's dtype. Raise `Unsupported` if the conversion could round its values.

    A program holds every number as a float32, even an integer or a truth value. So it cannot
    reproduce the rounding to a narrower float or to an integer.
    """
    if dtype is None:
        dtype = x.dtype
    if dtype == torch.bool and x.dtype != torch.bool:
        return x != 0

    is_between_integers = not dtype.is_floating_point and not x.is_floating_point()
    is_exact = dtype == torch.float32 or is_between_integers
    require(is_exact, f"it converts {x.dtype} to {dtype}", Unsupported)
    return torch.empty_like(x, dtype=dtype).copy_(x)


def _clone(x: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    return torch.empty_like(x, memory_format=memory_format).copy_(x)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [tensor for tensor in tensors if tensor.numel()]
    sizes = [part.shape[dim] for part in parts]
    shape = list(parts[0].shape)
    shape[dim] = sum(sizes)
    dtype = reduce(torch.promote_types, [part.dtype for part in parts])

    joined = torch.empty(shape, dtype=dtype)
    for destination, part in zip(joined.split(sizes, dim), parts, strict=True):
        destination.copy_(part)
    return joined


def _constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    require(len(pad) == 2 and min(pad) >= 0, "it pads several axes, or cuts one", Unsupported)
    before = x.new_full((*x.shape[:-1], pad[0]), value)
    after = x.new_full((*x.shape[:-1], pad[1]), value)
    return torch.cat([before, x, after], -1)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        front, back = x.tensor_split([-shift % x.shape[dim]], dim)
        x = torch.cat([back, front], dim)
    return x


def _pow(x: Tensor, exponent: float) -> Tensor:
    if exponent == 2:
        return x * x
    if exponent == 3:
        return x * x * x
    if exponent == 0.5:
        return x.sqrt()
    if exponent == -0.5:
        return x.rsqrt()
    raise Unsupported(f"it takes a power of {exponent}")


def _reciprocal(x: Tensor) -> Tensor:
    # torch computes `1 / x` with `reciprocal`, so writing that here would recurse.
    return torch.div(torch.ones(()), x)


def _addcmul(x: Tensor, left: Tensor, right: Tensor, value: float = 1) -> Tensor:
    product = left * right
    if value != 1:
        product = product * value
    return x + product


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        x = torch.where(x < min, min, x)
    if max is not None:
        x = torch.where(x > max, max, x)
    return x


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        # The usual form has (1 + tanh(y)) / 2, which equals sigmoid(2 y).
        cubic = x + _GELU_CUBIC_FACTOR * x * x * x
        return x * (math.sqrt(8 / math.pi) * cubic).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    largest = x.topk(1, dim).values
    weights = (x - largest).exp()
    return weights / weights.sum(dim, keepdim=True)


def _mean(x: Tensor, dims: Sequence[int] = (), keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(list(dims), keepdim)
    return total / (x.numel() // total.numel())


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        eps = torch.finfo(x.dtype).eps
    mean_square = (x * x).mean(_last_axes(shape), keepdim=True)
    normed = x * (mean_square + eps).rsqrt()
    return normed if weight is None else normed * weight


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    centered = x - x.mean(_last_axes(shape), keepdim=True)
    normed = _rms_norm(centered, shape, weight, eps)
    return normed if bias is None else normed + bias


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Compute `x[index]`, for one tensor of integers, as a lookup in a table of embeddings."""
    index = indices[0]
    if len(indices) > 1 or index is None or index.dtype == torch.bool:
        raise Unsupported("it indexes by a mask, or along several axes")
    rows = torch.embedding(x.reshape(len(x), -1), index)
    return rows.view(*index.shape, *x.shape[1:])


def _index_put(
    x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool = False
) -> Tensor:
    """Compute `x[mask] = value`, for a mask of the shape of `x` and a single value."""
    mask = indices[0]
    is_one_full_mask = len(indices) == 1 and mask.dtype == torch.bool and mask.shape == x.shape
    sets_one_value = not accumulate and value.dim() == 0
    require(is_one_full_mask and sets_one_value, "it writes to indexed entries", Unsupported)
    return torch.where(mask, value, x)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    """Compute a batched matrix product as elementwise products and a sum.

    This suits only small matrices. But unlike a linear layer's kernel, it does not need either
    matrix to be a fixed weight.
    """
    products = left[..., None] * right[..., None, :, :]
    return products.sum(-2)


# The keys are ATen's names. A truth value is 0 or 1, so `and` is a product.
_OWN_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_to_copy": _to_copy,
    "addcmul": _addcmul,
    "bitwise_and": lambda x, y: x * y,
    "bitwise_not": lambda x: x == 0,
    "bitwise_or": lambda x, y: torch.where(x, x, y),
    "bmm": _bmm,
    "cat": _cat,
    "clamp": _clamp,
    "clone": _clone,
    "constant_pad_nd": _constant_pad,
    "fill": torch.full_like,
    "ge": lambda x, y: ~(x < y),
    "gelu": _gelu,
    "gt": lambda x, y: torch.as_tensor(y) < x,
    "index": _index,
    "index_put": _index_put,
    "layer_norm": _layer_norm,
    "le": lambda x, y: ~(x > y),
    "mean": _mean,
    "ne": lambda x, y: ~(x == y),
    "neg": lambda x: x * -1,
    "pow": _pow,
    "reciprocal": _reciprocal,
    "relu": lambda x: _clamp(x, min=0.0),
    "rms_norm": _rms_norm,
    "roll": _roll,
    "rsqrt": lambda x: _reciprocal(x.sqrt()),
    "silu": lambda x: x * x.sigmoid(),
    "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
}
