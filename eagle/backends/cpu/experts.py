"""A layer of experts with packed weights, in the place of transformers' own module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.nn.linear import PackedLinear

_ALIGNMENT = 32  # An expert's rows fill whole panels, and its columns whole groups.
_CHOSEN = ("num_experts_per_tok", "top_k_experts")
Pack = Callable[[Tensor, Tensor | None], PackedLinear]  # It is given a weight and a bias.


def has_experts(module: nn.Module) -> bool:
    """transformers gives these marks to every module that follows its interface for experts."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def can_pack(module: Any) -> bool:
    if not has_experts(module) or getattr(module, "has_post_expert_norm", False):
        return False
    is_plain = isinstance(module.down_proj, Tensor) and module.down_proj.itemsize > 1
    return is_plain and _chosen(module) > 0


def _chosen(module: Any) -> int:
    return max(getattr(module.config, key, None) or 0 for key in _CHOSEN)


class PackedExperts(nn.Module):
    def __init__(self, own: Any, pack: Pack) -> None:
        """It takes the weights out of `own`, and keeps its activation."""
        super().__init__()
        self._activate = own._apply_gate if own.has_gate else own.act_fn.forward
        self.up = _Projection(own, "gate_up_proj" if own.has_gate else "up_proj", pack, 1)
        self.down = _Projection(own, "down_proj", pack, _chosen(own))

    def forward(self, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, width]. The other two are [tokens, chosen]."""
        outputs = self.down(self._activate(self.up(hidden[:, None], experts)), experts)
        first, *others = (outputs * weights[:, :, None]).unbind(1)
        return sum(others, first)


class _Projection(nn.Module):
    def __init__(self, own: Any, name: str, pack: Pack, vectors: int) -> None:
        from eagle.backends.cpu.kernels.experts import ExpertProduct

        super().__init__()
        weight, bias = getattr(own, name), getattr(own, f"{name}_bias") if own.has_bias else None
        weight = weight.mT if own.is_transposed else weight
        experts, self._outputs, inputs = weight.shape
        self._padding, rows = -inputs % _ALIGNMENT, -self._outputs % _ALIGNMENT
        if self._padding or rows:
            weight = F.pad(weight, (0, self._padding, 0, rows))
        bias = None if bias is None else F.pad(bias, (0, rows)).flatten()
        packed: Any = pack(weight.flatten(0, 1), bias)
        product = ExpertProduct(packed.product, experts, _chosen(own), vectors)
        self.layer, self.distinct = PackedLinear(packed.kernel, product), product.distinct
        setattr(own, name, None)

    def forward(self, vectors: Tensor, experts: Tensor) -> Tensor:
        vectors = F.pad(vectors, (0, self._padding)) if self._padding else vectors
        outputs = self.layer(torch.cat([vectors.flatten(1), experts.float()], 1))
        return outputs.unflatten(1, (experts.shape[1], -1))[:, :, : self._outputs]


class ExpertTally:
    """Counts the distinct experts that each layer of a model read in its last forward pass."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        modules: list[Any] = list(model.modules())
        self._packed = [each.up.distinct for each in modules if isinstance(each, PackedExperts)]
        self._plain = {
            each: torch.zeros((), device=device) for each in filter(has_experts, modules)
        }

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._plain:
                stack.enter_context(module.register_forward_pre_hook(self._count))
            yield

    def mean(self) -> Tensor | None:
        """Return None for a model without experts."""
        counts = [*self._packed, *self._plain.values()]
        return torch.stack(counts).mean() if counts else None

    def _count(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) > 1:  # Unlike `unique`, this has one shape, so a CUDA graph can replay it.
            ordered = inputs[1].flatten().sort().values
            self._plain[module].copy_(1 + (ordered.diff() != 0).sum())
