"""Compute the target's logits from its last hidden state.

Training stores hidden states and not logits, which would be many times larger.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.models.loaded import Models


@dataclass(frozen=True)
class Teacher:
    """The target's frozen output layer."""

    weight: Tensor
    """The layer's matrix: [vocab, hidden]."""
    bias: Tensor | None = None
    """The layer's bias, if it has one: [vocab]."""
    soft_cap: float | None = None
    """If this is set, a tanh limits the logits to between -soft_cap and soft_cap, as in Gemma 2."""

    @staticmethod
    def of(models: Models) -> "Teacher":
        """Return the output layer of a loaded target."""
        weight, bias, soft_cap = models.output_layer()
        return Teacher(weight, bias, soft_cap)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits [..., vocab] of last hidden states [..., hidden]."""
        logits = F.linear(features, self.weight, self.bias)
        if not self.soft_cap:
            return logits
        return (logits / self.soft_cap).tanh_() * self.soft_cap

    def restricted_to(self, tokens: Tensor | slice) -> "Teacher":
        """Return a teacher that computes only the logits that `tokens` selects."""
        bias = None if self.bias is None else self.bias[tokens]
        return replace(self, weight=self.weight[tokens], bias=bias)

    def to(self, device_or_dtype: torch.device | torch.dtype) -> "Teacher":
        bias = None if self.bias is None else self.bias.to(device_or_dtype)
        return replace(self, weight=self.weight.to(device_or_dtype), bias=bias)
