"""torch's operations that a trace records as simpler ones. Each has its name in ATen."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from eagle.errors import Unsupported, require


def _converted(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """A program has only float32, which also stands for integers and for truth values."""
    dtype = dtype or x.dtype
    if dtype == torch.bool and x.dtype != torch.bool:
        return x != 0
    is_exact = dtype == torch.float32 or not (dtype.is_floating_point or x.is_floating_point())
    require(is_exact, f"it converts {x.dtype} to {dtype}", Unsupported)
    return torch.empty_like(x, dtype=dtype).copy_(x)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [each for each in tensors if each.numel()]
    sizes, shape = [each.shape[dim] for each in parts], list(parts[0].shape)
    shape[dim] = sum(sizes)
    whole = torch.empty(shape, dtype=reduce(torch.promote_types, (each.dtype for each in parts)))
    for place, part in zip(whole.split(sizes, dim), parts, strict=True):
        place.copy_(part)
    return whole


def _padded(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    require(len(pad) == 2 and min(pad) >= 0, "it pads several axes, or cuts one", Unsupported)
    before, after = (x.new_full((*x.shape[:-1], count), value) for count in pad)
    return torch.cat([before, x, after], -1)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _power(x: Tensor, exponent: float) -> Tensor:
    require(exponent in (2, 3, 0.5, -0.5), f"it takes a power of {exponent}", Unsupported)
    if exponent > 1:
        return x * x if exponent == 2 else x * x * x
    return x.sqrt() if exponent > 0 else x.rsqrt()


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _mean(x: Tensor, dim: Sequence[int], keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(list(dim), keepdim)
    return total / (x.numel() // total.numel())


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.topk(1, dim).values).exp()
    return weights / weights.sum(dim, keepdim=True)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    x = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    x = _rms_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, weight, eps)
    return x if bias is None else x + bias


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    index, *others = indices
    is_lookup = index is not None and not others and index.dtype != torch.bool
    require(is_lookup, "it indexes by a mask, or along several axes", Unsupported)
    assert index is not None
    return torch.embedding(x.reshape(len(x), -1), index).view(*index.shape, *x.shape[1:])


def _index_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, adds: bool = False) -> Tensor:
    is_fill = [each.dtype for each in indices] == [torch.bool] and indices[0].shape == x.shape
    require(is_fill and not (adds or value.dim()), "it writes to indexed entries", Unsupported)
    return torch.where(indices[0], value, x)


def _outer_products(x: Tensor, y: Tensor) -> Tensor:
    return (x[..., None] * y[..., None, :, :]).sum(-2)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_to_copy": _converted,
    "addcmul": lambda x, y, z, value=1: x + (y * z if value == 1 else y * z * value),
    "bitwise_and": lambda x, y: x * y,
    "bitwise_not": lambda x: x == 0,
    "bitwise_or": lambda x, y: torch.where(x, x, y),
    "bmm": _outer_products,
    "cat": _cat,
    "clamp": _clamp,
    "clamp_max": lambda x, limit: _clamp(x, None, limit),
    "clamp_min": _clamp,
    "clone": lambda x, memory_format=torch.preserve_format: torch.empty_like(
        x, memory_format=memory_format
    ).copy_(x),
    "constant_pad_nd": _padded,
    "fill": torch.full_like,
    "ge": lambda x, y: ~(x < y),
    "gelu": _gelu,
    "gt": lambda x, y: torch.as_tensor(y) < x,
    "index": _index,
    "index_put": _index_put,
    "layer_norm": _layer_norm,
    "le": lambda x, y: ~(x > y),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "mean": _mean,
    "ne": lambda x, y: ~(x == y),
    "neg": lambda x: x * -1,
    "pow": _power,
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "relu": lambda x: _clamp(x, 0.0),
    "rms_norm": _rms_norm,
    "roll": _roll,
    "rsqrt": lambda x: torch.div(torch.ones(()), x.sqrt()),
    "rsub": lambda x, y: torch.sub(torch.as_tensor(y), x),
    "silu": lambda x: x * x.sigmoid(),
    "softplus": _softplus,
    "stack": lambda tensors, dim=0: _cat([each.unsqueeze(dim) for each in tensors], dim),
    "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
    "zero": torch.zeros_like,
}
