"""The operations between a layer's matrix products, as one kernel each.

Each kernel computes in float32. `eagle.nn.elementwise` has the plain definitions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.cuda.kernels.launching import on_its_device

_GATE_BLOCK = 1024  # One program of `_gate` computes this many outputs of one token.
_ROTATED_HEADS = 8  # One program of `_rotate` handles this many heads of one token.


@on_its_device
def add_and_norm(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float | None
) -> tuple[Tensor, Tensor]:
    """Return the sum `hidden + update` [..., width], and the RMS norm of that sum."""
    hidden = hidden.contiguous()
    update = update.contiguous()
    total = torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    if eps is None:
        eps = torch.finfo(hidden.dtype).eps

    width = hidden.shape[-1]
    grid = (hidden.numel() // width,)
    _add_and_norm[grid](
        hidden,
        update,
        weight,
        total,
        normed,
        eps,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=8,
    )
    return total, normed


@on_its_device
def gate(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where `gate` and `up` are the two halves of the last axis."""
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = (out.numel() // width, triton.cdiv(width, _GATE_BLOCK))
    _gate[grid](gate_up.contiguous(), out, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


@on_its_device
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `heads` [rows, heads, tokens, head_dim], whose last axis must be contiguous.

    `cos` and `sin` are the results of `cos_and_sin`.
    """
    rows, head_count, tokens, head_dim = heads.shape
    out = heads.new_empty(rows, tokens, head_count, head_dim)
    cos = cos.expand(rows, 1, tokens, head_dim).contiguous()
    sin = sin.expand(rows, 1, tokens, head_dim).contiguous()

    grid = (rows * tokens, triton.cdiv(head_count, _ROTATED_HEADS))
    _rotate[grid](
        heads,
        cos,
        sin,
        out,
        row_stride=heads.stride(0),
        head_stride=heads.stride(1),
        token_stride=heads.stride(2),
        tokens=tokens,
        HEADS=head_count,
        HEAD_DIM=head_dim,
        HEAD_BLOCK=_ROTATED_HEADS,
        CHANNEL_BLOCK=triton.next_power_of_2(head_dim),
    )
    return out.transpose(1, 2)


@on_its_device
def cos_and_sin(
    positions: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines [rows, 1, tokens, head_dim], each times `amplitude`."""
    rows, tokens = positions.shape
    head_dim = len(frequencies)
    cos, sin = positions.new_empty(2, rows, 1, tokens, head_dim, dtype=dtype)
    _cos_and_sin[(rows * tokens,)](
        positions.contiguous(),
        frequencies,
        cos,
        sin,
        amplitude,
        HEAD_DIM=head_dim,
        BLOCK=triton.next_power_of_2(head_dim),
    )
    return cos, sin


@triton.jit
def _cos_and_sin(
    positions: tl.tensor,
    frequencies: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    amplitude: float,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the cosines and the sines of one token's angles."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    exists = channel < HEAD_DIM

    position = tl.load(positions + token).to(tl.float32)
    angles = position * tl.load(frequencies + channel, mask=exists, other=0)
    tl.store(cos + token * HEAD_DIM + channel, tl.cos(angles) * amplitude, mask=exists)
    tl.store(sin + token * HEAD_DIM + channel, tl.sin(angles) * amplitude, mask=exists)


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
    """For one token, write `hidden + update` to `total`, and its RMS norm to `normed`."""
    column = tl.arange(0, BLOCK)
    exists = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, mask=exists).to(tl.float32)

    residual = tl.load(hidden + offset, mask=exists, other=0).to(tl.float32)
    exact_sum = residual + tl.load(update + offset, mask=exists, other=0)
    rounded_sum = exact_sum.to(total.dtype.element_ty)
    tl.store(total + offset, rounded_sum, mask=exists)

    # The norm reads the sum after rounding to the output's dtype, as the plain definition does.
    x = rounded_sum.to(tl.float32)
    destination = normed + offset
    mean_square = tl.sum(x * x) / WIDTH
    tl.store(destination, x * tl.rsqrt(mean_square + eps) * gain, mask=exists)


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write `silu(gate) * up` for one block of one token's columns."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = column < WIDTH

    source = gate_up + token * 2 * WIDTH + column
    gates = tl.load(source, mask=exists).to(tl.float32)
    ups = tl.load(source + WIDTH, mask=exists)
    tl.store(out + token * WIDTH + column, gates * tl.sigmoid(gates) * ups, mask=exists)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    head_stride: int,
    token_stride: int,
    tokens: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """Apply RoPE to some heads of one token, and write to `out` [rows, tokens, heads, head_dim].

    RoPE rotates each channel together with a partner, which is `HEAD_DIM // 2` channels away. The
    first half of `sin` is already negated, so all channels use the same formula.
    """
    flat_token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    channel = tl.arange(0, CHANNEL_BLOCK)
    exists = (head < HEADS) & (channel < HEAD_DIM)

    # `flat_token` is `row * tokens + token`, and `source` is [rows, heads, tokens, head_dim].
    row_start = source + (flat_token // tokens) * row_stride
    head_start = row_start + (flat_token % tokens) * token_stride + head * head_stride
    x = tl.load(head_start + channel, mask=exists).to(tl.float32)
    partner_channel = (channel + HEAD_DIM // 2) % HEAD_DIM
    partner = tl.load(head_start + partner_channel, mask=exists).to(tl.float32)

    angle_offset = flat_token * HEAD_DIM + channel
    rotated = x * tl.load(cos + angle_offset, mask=channel < HEAD_DIM)
    rotated += partner * tl.load(sin + angle_offset, mask=channel < HEAD_DIM)
    tl.store(out + (flat_token * HEADS + head) * HEAD_DIM + channel, rotated, mask=exists)
