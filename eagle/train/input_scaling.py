"""Reparametrize a head's weights, so that the optimizer sees inputs and outputs of unit scale.

Embeddings and features differ in magnitude about tenfold, and a few feature channels are about ten
times larger than the other channels. So some weights are trained as W = V * scale, where the scale
is fixed and the optimizer updates V. The head computes the same function as before, and is saved
with plain weights.
"""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle.heads.base import Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.kind import HeadKind


class _Scaled(nn.Module):
    """Multiplies a weight by a fixed `scale`, for use with `torch.nn.utils.parametrize`."""

    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, trained_weight: Tensor) -> Tensor:
        return trained_weight * self.scale.to(trained_weight.dtype)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight / self.scale


@torch.no_grad()
def scale_weights(head: Head, statistics: FeatureStatistics) -> None:
    """Reparametrize, in place, each layer for which `head.weight_scales` gives a scale."""
    for module_name, scale in head.weight_scales(statistics).items():
        module = head.get_submodule(module_name)
        parametrize.register_parametrization(module, "weight", _Scaled(scale))


@torch.no_grad()
def with_scales_folded_in(kind: HeadKind, head: Head) -> Head:
    """Return a plain copy of `head` for decoding, with the scales multiplied into its weights."""
    plain_head = kind.empty(head.config)
    tensor_names = [name for name, _ in plain_head.named_parameters()]
    tensor_names += [name for name, _ in plain_head.named_buffers()]

    for name in tensor_names:
        # Reading a reparametrized weight by its usual name gives the product V * scale.
        tensor = attrgetter(name)(head).detach()
        module_name, _, attribute = name.rpartition(".")
        module = plain_head.get_submodule(module_name)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)
    return plain_head.eval()
