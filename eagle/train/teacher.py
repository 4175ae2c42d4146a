"""Compute the target's logits from its stored last hidden state."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.models.loaded import Models


@dataclass(frozen=True)
class Teacher:
    weight: Tensor  # [vocab, hidden]
    bias: Tensor | None = None
    soft_cap: float | None = None  # Gemma-2 has one.

    @staticmethod
    def of(models: Models) -> "Teacher":
        return Teacher(*models.output_layer())

    def __call__(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias)
        return (logits / self.soft_cap).tanh_() * self.soft_cap if self.soft_cap else logits

    def among(self, tokens: Tensor | slice) -> "Teacher":
        bias = None if self.bias is None else self.bias[tokens]
        return replace(self, weight=self.weight[tokens], bias=bias)

    def to(self, where: torch.device | torch.dtype) -> "Teacher":
        bias = None if self.bias is None else self.bias.to(where)
        return replace(self, weight=self.weight.to(where), bias=bias)
