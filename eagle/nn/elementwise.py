"""The operations between a layer's matrix products. torch.compile can fuse each of them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def _gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _add_and_norm(
    hidden: Tensor, update: Tensor, weight: Tensor, eps: float | None
) -> tuple[Tensor, Tensor]:
    hidden = hidden + update
    return hidden, F.rms_norm(hidden, weight.shape, weight, eps)


def _cos_and_sin(
    positions: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    angles = positions[:, None, :, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if amplitude != 1:
        cos, sin = cos * amplitude, sin * amplitude
    return cos.to(dtype), sin.to(dtype)


class ElementwiseOps(NamedTuple):
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
    cos_and_sin: Callable[[Tensor, Tensor, float, torch.dtype], tuple[Tensor, Tensor]]


PLAIN_OPS = ElementwiseOps(_rotate, _gate, _add_and_norm, _cos_and_sin)


@cache
def compiled_ops() -> ElementwiseOps:
    return ElementwiseOps._make(torch.compile(each, dynamic=True) for each in PLAIN_OPS)


def without_recompiling(ops: ElementwiseOps) -> ElementwiseOps:
    """An input that no compiled code fits runs eagerly, so that no round waits for the compiler."""
    return ElementwiseOps._make(map(torch.compiler.set_stance("eager_on_recompile"), ops))


def use_ops(model: nn.Module, ops: ElementwiseOps) -> None:
    for module in model.modules():
        if hasattr(module, "ops"):
            module.ops = ops  # type: ignore[assignment]
