"""Small tensor helpers. In every tensor of the engine, the first axis is the batch's rows."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE_BYTES = 64
_ROWS_CHECKED_AT_ONCE = 1024
# Features count as equal within this relative error. Rounding to half precision causes far less.
FEATURE_TOLERANCE = 0.1


def to_device(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copy Python numbers to `device`. Unlike `torch.tensor`, this does not wait for the device."""
    if dtype == torch.long:
        # Every round makes several such tensors, and NumPy reads lists faster than torch does.
        on_host = torch.from_numpy(np.array(values, np.int64))
    else:
        on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.to(device, non_blocking=True)


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Return rows of token ids as one tensor. Shorter rows are padded with zeros on the right."""
    longest = max(map(len, rows))
    padded_rows = [list(row) + [0] * (longest - len(row)) for row in rows]
    return to_device(padded_rows, device)


def zeros_in_huge_pages(size: int) -> Tensor:
    """Return a CPU tensor of `size` zero bytes, whose address is aligned to a cache line.

    Unlike torch, NumPy asks Linux to put large arrays in huge pages, which are read faster.
    """
    memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    address = memory.ctypes.data
    start = (-address) % _CACHE_LINE_BYTES  # This is the distance to the next aligned address.
    return torch.from_numpy(memory[start : start + size])


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[row, index[row, j]]` for each row and each j.

    `index` is [rows, picks], and `values` is [rows, count] or [rows, count, width].
    """
    if values.dim() == 2:
        return values.gather(1, index)
    # index_select copies whole vectors, which is many times faster than gather.
    rows, count, _ = values.shape
    if rows == 1:
        return values.index_select(1, index[0])
    row_starts = torch.arange(0, rows * count, count, device=index.device)
    index = index + row_starts[:, None]
    return values.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def last_of(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Return each row's last entry before its padding, as [rows, 1, ...].

    Row r of `values` has `counts[r]` real entries. If that count is 0, the row's first padding
    entry is returned.
    """
    last_indices = [count - 1 if count else 0 for count in counts]
    return take(values, to_device(last_indices, values.device)[:, None])


def describe(value: object) -> str:
    """Name a tensor's shape and type for an error message, such as "[2, 3] of int64"."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{list(value.shape)} of {str(value.dtype).removeprefix('torch.')}"


def map_tensors(function: Callable[..., Tensor], *values: Any) -> Any:
    """Rebuild nested tuples and dataclasses, with `function` applied to every tensor inside.

    Several `values` must have the same structure, and `function` then gets one tensor from each.
    Anything that is not a tensor is taken from the first value.
    """
    first = values[0]
    if isinstance(first, Tensor):
        return function(*values)
    if isinstance(first, tuple):
        parts = [map_tensors(function, *part) for part in zip(*values, strict=True)]
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*parts) if is_named_tuple else tuple(parts)
    if is_dataclass(first):
        fields = (tuple(vars(value).values()) for value in values)
        return type(first)(*map_tensors(function, *fields))  # type: ignore[misc]
    return first


def holds_exactly(dtype: torch.dtype, weight: Tensor) -> bool:
    """Say whether `dtype` holds `weight` as exactly as float32 does."""
    if dtype in (weight.dtype, torch.float32):
        return True
    parts = (part.float() for part in weight.split(_ROWS_CHECKED_AT_ONCE))
    return all(torch.equal(part.to(dtype).float(), part) for part in parts)


def relative_errors(features: Tensor, reference: Tensor, num_states: int) -> Tensor:
    """Compare two tensors [tokens, width], each of `num_states` hidden states side by side.

    Return the median over the tokens of |features - reference| / |reference|: [num_states].
    """
    features = features.float().cpu().unflatten(1, (num_states, -1))
    reference = reference.float().cpu().unflatten(1, (num_states, -1))
    # The lower bound is needed because a padding token's state can be all zeros.
    reference_norms = reference.norm(dim=2).clamp(min=1e-12)
    errors = (features - reference).norm(dim=2) / reference_norms
    return errors.median(0).values
