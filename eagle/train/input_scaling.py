"""Reparametrize a head's weights, so that the optimizer sees inputs and outputs of unit scale.

Embeddings and features differ in size by an order of magnitude, and a few feature channels by
another. The head computes the same function as before, and is saved as a plain checkpoint.
"""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle.heads.base import Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.kind import HeadKind


class _Scaled(nn.Module):
    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.scale.to(weight.dtype)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight / self.scale


@torch.no_grad()
def scale_weights(head: Head, statistics: FeatureStatistics) -> None:
    for path, factor in head.weight_scales(statistics).items():
        parametrize.register_parametrization(head.get_submodule(path), "weight", _Scaled(factor))


@torch.no_grad()
def without_scaling(kind: HeadKind, head: Head) -> Head:
    """Return a plain head for decoding, with the scales multiplied into its weights."""
    plain = kind.empty(head.config)
    for name, _ in [*plain.named_parameters(), *plain.named_buffers()]:
        path, _, attribute = name.rpartition(".")
        module, tensor = plain.get_submodule(path), attrgetter(name)(head).detach()
        is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, False) if is_parameter else tensor)
    return plain.eval()
