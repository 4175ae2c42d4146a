"""The operations between a layer's matrix products, as one kernel each.

Each kernel computes in float32. `eagle.nn.elementwise` has the definitions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device

_GATE_BLOCK = 1024
_ROTATED_HEADS = 8  # One program rotates this many heads of one token.


@on_its_device
def add_and_norm(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float | None
) -> tuple[Tensor, Tensor]:
    hidden, update, width = hidden.contiguous(), update.contiguous(), hidden.shape[-1]
    total, normed = torch.empty_like(hidden), torch.empty_like(hidden)
    eps = torch.finfo(hidden.dtype).eps if eps is None else eps
    _add_and_norm[(hidden.numel() // width,)](
        hidden,
        update,
        weight,
        total,
        normed,
        eps,
        width,
        triton.next_power_of_2(width),
        num_warps=8,
    )
    return total, normed


@on_its_device
def gate(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = out.numel() // width, triton.cdiv(width, _GATE_BLOCK)
    _gate[grid](gate_up.contiguous(), out, width, _GATE_BLOCK)
    return out


@on_its_device
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [rows, heads, tokens, head_dim], with its last axis contiguous."""
    rows, count, tokens, size = heads.shape
    out = heads.new_empty(rows, tokens, count, size)
    cos, sin = (each.expand(rows, 1, tokens, size).contiguous() for each in (cos, sin))
    _rotate[rows * tokens, triton.cdiv(count, _ROTATED_HEADS)](
        heads,
        cos,
        sin,
        out,
        *heads.stride()[:3],
        tokens,
        count,
        size,
        _ROTATED_HEADS,
        triton.next_power_of_2(size),
    )
    return out.transpose(1, 2)


@on_its_device
def cos_and_sin(
    positions: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (rows, tokens), size = positions.shape, len(frequencies)
    cos, sin = positions.new_empty(2, rows, 1, tokens, size, dtype=dtype)
    _cos_and_sin[(rows * tokens,)](
        positions.contiguous(), frequencies, cos, sin, amplitude, size, triton.next_power_of_2(size)
    )
    return cos, sin


@triton.jit
def _cos_and_sin(
    positions: tl.tensor,
    frequencies: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    amplitude: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = channel < SIZE
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + channel, inside, 0)
    tl.store(cos + token * SIZE + channel, tl.cos(angles) * amplitude, inside)
    tl.store(sin + token * SIZE + channel, tl.sin(angles) * amplitude, inside)


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside, place = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside).to(tl.float32)
    summed = tl.load(hidden + place, inside, 0).to(tl.float32) + tl.load(update + place, inside, 0)
    # The norm reads the rounded sum, as it does when the two steps are separate.
    summed = summed.to(total.dtype.element_ty)
    tl.store(total + place, summed, inside)
    wide = summed.to(tl.float32)
    tl.store(normed + place, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain, inside)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source = column < WIDTH, gate_up + token * 2 * WIDTH + column
    gates, ups = tl.load(source, inside).to(tl.float32), tl.load(source + WIDTH, inside)
    tl.store(out + token * WIDTH + column, gates * tl.sigmoid(gates) * ups, inside)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    head_stride: int,
    token_stride: int,
    tokens: int,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    flat = tl.program_id(0).to(tl.int64)
    head, channel = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)
    inside = (head < COUNT) & (channel < SIZE)
    source = heads + flat // tokens * row_stride + flat % tokens * token_stride + head * head_stride
    own = tl.load(source + channel, inside).to(tl.float32)
    partner = tl.load(source + (channel + SIZE // 2) % SIZE, inside).to(tl.float32)
    angle = flat * SIZE + channel
    turned = own * tl.load(cos + angle, channel < SIZE)
    turned += partner * tl.load(sin + angle, channel < SIZE)
    tl.store(out + (flat * COUNT + head) * SIZE + channel, turned, inside)
