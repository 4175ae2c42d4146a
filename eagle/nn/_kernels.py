"""Compiled float32 loops for the work between a layer's matrix products (see _fused.py)."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
_F = TypeVar("_F", bound=Callable[..., Any])
f32 = np.float32


def _kernel(function: _F) -> _F:
    # Reordered sums let the loops vectorize; infinities and NaNs keep their meaning.
    options: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
    return cast(_F, numba.njit(cache=True, **options)(function))


@_kernel
def _exp(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, within float32 rounding. Unlike the C library's, it vectorizes."""
    wide = max(np.float64(x), -87.0) * 1.4426950408889634  # e**x = 2**whole * e**rest
    whole = np.floor(wide + 0.5)
    rest = f32((wide - whole) * 0.6931471805599453)
    series = f32(1 / 5040)
    for term in (f32(1 / 720), f32(1 / 120), f32(1 / 24), f32(1 / 6), f32(0.5), f32(1), f32(1)):
        series = series * rest + term
    power = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return f32(0) if x < -87 else series * power


@_kernel
def _normalize(vector: Array, weight: Array, eps: float, out: Array) -> None:
    squares = f32(0)
    for i in range(len(vector)):
        squares += vector[i] * vector[i]
    scale = f32(1 / np.sqrt(squares / len(vector) + eps))
    for i in range(len(vector)):
        out[i] = vector[i] * scale * weight[i]


@_kernel
def add_and_normalize(hidden: Array, update: Array, weight: Array, eps: float, out: Array) -> None:
    """hidden += update; out = rms_norm(hidden), or a copy if `weight` is empty. [tokens, width]."""
    for token in range(len(hidden)):
        for i in range(hidden.shape[1]):
            hidden[token, i] += update[token, i]
            out[token, i] = hidden[token, i]
        if len(weight):
            _normalize(hidden[token], weight, eps, out[token])


@_kernel
def gate(gate_up: Array, out: Array) -> None:
    """out = silu(gate) * up, for `gate_up` [tokens, 2 * width]."""
    width = out.shape[1]
    for token in range(len(out)):
        gates, ups, results = gate_up[token, :width], gate_up[token, width:], out[token]
        for i in range(width):
            small = _exp(-abs(gates[i]))
            results[i] = gates[i] * (f32(1) if gates[i] > 0 else small) / (f32(1) + small) * ups[i]


@_kernel
def rotate_and_store(
    qkv: Array,  # [rows * tokens, (heads + 2 * kv_heads) * head_dim]; overwritten
    norms: Array,  # [2, head_dim] for queries and keys, or empty
    eps: float,
    cos: Array,  # [rows * tokens, head_dim]
    sin: Array,
    slots: NDArray[np.int64],  # [rows, tokens]
    store: Array,  # [layers, 2, rows or more, kv_heads, capacity, head_dim]
    layer: int,
    queries: Array,  # out: [rows, heads, tokens, head_dim]
) -> None:
    rows, heads, tokens, size = queries.shape
    kv_heads, half = store.shape[3], size // 2
    for row in range(rows):
        for token in range(tokens):
            flat, slot = row * tokens + token, slots[row, token]
            for head in range(heads + kv_heads):
                vector = qkv[flat, head * size : (head + 1) * size]
                if len(norms):
                    _normalize(vector, norms[int(head >= heads)], eps, vector)
                if head < heads:
                    out = queries[row, head, token]
                else:
                    out = store[layer, 0, row, head - heads, slot]
                for i in range(half):
                    j = i + half
                    out[i] = vector[i] * cos[flat, i] + vector[j] * sin[flat, i]
                    out[j] = vector[j] * cos[flat, j] + vector[i] * sin[flat, j]
            for head in range(kv_heads):
                start = (heads + kv_heads + head) * size
                for i in range(size):
                    store[layer, 1, row, head, slot, i] = qkv[flat, start + i]


@_kernel
def attend(
    queries: Array,  # [rows, heads, tokens, head_dim]
    store: Array,
    layer: int,
    mask: Array,  # [rows, 1, tokens, span], additive
    out: Array,  # [rows * tokens, heads * head_dim]
) -> None:
    rows, heads, tokens, size = queries.shape
    span, group = mask.shape[3], heads // store.shape[3]
    weights = np.empty(span + 3, np.float32)  # the loops below take four slots at a time
    for row in range(rows):
        for head in range(heads):
            keys, values = store[layer, 0, row, head // group], store[layer, 1, row, head // group]
            for token in range(tokens):
                _dot_keys(queries[row, head, token], keys, span, weights)
                _softmax(weights, f32(size**-0.5), mask[row, 0, token])
                _mix_values(weights, values, span, out[row * tokens + token, head * size :])


@_kernel
def _dot_keys(query: Array, keys: Array, span: int, out: Array) -> None:
    for a in range(0, span, 4):
        b, c, d = min(a + 1, span - 1), min(a + 2, span - 1), min(a + 3, span - 1)
        first = second = third = fourth = f32(0)
        for i in range(len(query)):
            first += query[i] * keys[a, i]
            second += query[i] * keys[b, i]
            third += query[i] * keys[c, i]
            fourth += query[i] * keys[d, i]
        out[a], out[a + 1], out[a + 2], out[a + 3] = first, second, third, fourth


@_kernel
def _softmax(scores: Array, scale: np.float32, bias: Array) -> None:
    """In place over the first `len(bias)` scores; the rest become 0."""
    best, total = f32(-np.inf), f32(0)
    for slot in range(len(bias)):
        scores[slot] = scores[slot] * scale + bias[slot]
        best = max(best, scores[slot])
    for slot in range(len(bias)):
        scores[slot] = _exp(scores[slot] - best)
        total += scores[slot]
    for slot in range(len(scores)):
        scores[slot] = scores[slot] / total if slot < len(bias) else 0


@_kernel
def _mix_values(weights: Array, values: Array, span: int, out: Array) -> None:
    out[: values.shape[1]] = 0
    for a in range(0, span, 4):
        b, c, d = min(a + 1, span - 1), min(a + 2, span - 1), min(a + 3, span - 1)
        first, second, third, fourth = weights[a], weights[a + 1], weights[a + 2], weights[a + 3]
        for i in range(values.shape[1]):
            pair = first * values[a, i] + second * values[b, i]
            out[i] += pair + third * values[c, i] + fourth * values[d, i]
