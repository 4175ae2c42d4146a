"""The operations between a layer's matrix products.

Each operation is several calls of torch, which a back end can fuse into one kernel. A module calls
the operations through its attribute `ops`, so that `use_ops` can swap them all at once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `heads` [rows, heads, tokens, head_dim]. `sin` has its first half negated."""
    scaled = heads * cos
    swapped_halves = heads.roll(heads.shape[-1] // 2, -1)
    return torch.addcmul(scaled, swapped_halves, sin)


def _gate(gate_up: Tensor) -> Tensor:
    """Apply SwiGLU to the outputs of the gate and up projections, which lie side by side."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _add_and_norm(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float | None
) -> tuple[Tensor, Tensor]:
    """Return the residual sum `hidden + update`, and the RMS norm of that sum."""
    hidden = hidden + update
    return hidden, F.rms_norm(hidden, weight.shape, weight, eps)


def _cos_and_sin(
    positions: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines [rows, 1, tokens, head_dim] at `positions` [rows, tokens]."""
    angles = positions[:, None, :, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    if amplitude != 1:
        cos = cos * amplitude
        sin = sin * amplitude
    return cos.to(dtype), sin.to(dtype)


class ElementwiseOps(NamedTuple):
    """One implementation of each operation. `PLAIN_OPS` is the reference implementation."""

    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    """`rotate(heads, cos, sin)` applies RoPE to queries or keys."""
    gate: Callable[[Tensor], Tensor]
    """`gate(gate_up)` splits its input into halves, and returns `silu(first) * second`."""
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
    """`add_and_norm(hidden, update, weight, eps)` returns `hidden + update`, and its RMS norm."""
    cos_and_sin: Callable[[Tensor, Tensor, float, torch.dtype], tuple[Tensor, Tensor]]
    """`cos_and_sin(positions, frequencies, amplitude, dtype)` returns the inputs for `rotate`."""


PLAIN_OPS = ElementwiseOps(_rotate, _gate, _add_and_norm, _cos_and_sin)


def use_ops(model: nn.Module, ops: ElementwiseOps) -> None:
    """Set the attribute `ops` on every submodule of `model` that has one."""
    for module in model.modules():
        if hasattr(module, "ops"):
            module.ops = ops  # type: ignore[assignment]
