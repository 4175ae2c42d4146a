"""Let the optimizer see a head whose inputs and outputs have unit scale.

Embeddings and features differ in size by an order of magnitude, and a few feature channels by
another. The scales are parametrizations of the weights, so the head that trains is the very head
that decodes, and what is saved is a plain EAGLE-1 checkpoint.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle.heads._eagle1 import Eagle1Head


@dataclass(frozen=True)
class Scales:
    mean: Tensor  # [hidden] of the features
    spread: Tensor  # [hidden] their standard deviation
    embedding: Tensor  # [] root mean square

    @staticmethod
    def measure(features: Tensor, embeddings: Tensor) -> "Scales":
        spread = features.std(0, correction=0)
        floor = 0.01 * features.square().mean().sqrt()
        return Scales(features.mean(0), spread.clamp(min=floor), embeddings.square().mean().sqrt())


class _Scaled(nn.Module):
    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.scale


def condition(head: Eagle1Head, scales: Scales) -> None:
    """Rescale a fresh head, and start it at the mean feature."""
    spread = scales.spread
    stream_size = (scales.mean.square() + spread.square()).mean().sqrt()
    inputs = torch.cat([scales.embedding.expand_as(spread), spread])
    factors = {"fc": spread[:, None] / inputs}
    for index in range(len(head.layers)):
        factors |= {
            f"layers.{index}.self_attn.qkv_proj": 1 / spread,
            f"layers.{index}.self_attn.o_proj": spread[:, None],
            f"layers.{index}.mlp.gate_up_proj": stream_size / spread,  # it reads a normed stream
            f"layers.{index}.mlp.down_proj": spread[:, None],
        }
    for path, factor in factors.items():
        parametrize.register_parametrization(head.get_submodule(path), "weight", _Scaled(factor))
    with torch.no_grad():
        head.fc.bias.copy_(scales.mean - head.fc.weight[:, len(spread) :] @ scales.mean)


def fold(head: Eagle1Head) -> None:
    """Multiply the scales into the weights."""
    for module in list(head.modules()):
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight")
