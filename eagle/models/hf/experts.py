"""transformers' mixture-of-experts layers: packing their weights, and counting the experts used.

Packing converts weights to the layout that the back end's kernels read.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eagle.models.hf.private import private
from eagle.models.placement import Placement

# Each family spells the number of experts that a token chooses in one of these ways.
_EXPERTS_PER_TOKEN_KEYS = ("num_experts_per_tok", "top_k_experts")


def is_layer_of_experts(module: nn.Module) -> bool:
    """Return whether `module` has the attributes that transformers sets on a layer of experts."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def can_pack_experts(module: Any) -> bool:
    """Return whether `PackedExperts` can take the place of a module."""
    if not is_layer_of_experts(module) or getattr(module, "has_post_expert_norm", False):
        return False
    is_unquantized = isinstance(module.down_proj, Tensor) and module.down_proj.itemsize > 1
    return is_unquantized and _experts_per_token(module) > 0


def matrices_of_experts(module: Any) -> list[Tensor]:
    """Return the two weights of a layer of experts, each as [experts, outputs, inputs]."""
    weights = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
    return [weight.mT if module.is_transposed else weight for weight in weights]


def _experts_per_token(module: Any) -> int:
    """Return how many experts each token chooses, or 0 if the config does not say."""
    counts = [getattr(module.config, key, None) for key in _EXPERTS_PER_TOKEN_KEYS]
    return max((count for count in counts if count), default=0)


class PackedExperts(nn.Module):
    """A layer of experts with packed weights, in the place of transformers' own module."""

    def __init__(self, original: Any, placement: Placement) -> None:
        """Take the weights out of the `original` module, and keep only its activation."""
        super().__init__()
        if original.has_gate:
            self._activate = private(original, "_apply_gate")
            self._up_name = "gate_up_proj"
        else:
            self._activate = original.act_fn.forward
            self._up_name = "up_proj"
        self._is_transposed = original.is_transposed
        self.up = _take_projection(original, self._up_name, placement, has_input_per_expert=False)
        self.down = _take_projection(original, "down_proj", placement, has_input_per_expert=True)

    def refill(self, tensors: dict[str, Tensor]) -> bool:
        """Do what `PackedLinear.refill` does, given the original module's tensors by attribute."""
        has_moved = False
        for name, projection in ((self._up_name, self.up), ("down_proj", self.down)):
            weight = tensors[name].mT if self._is_transposed else tensors[name]
            has_moved |= projection.refill(weight, tensors.get(f"{name}_bias"))
        return has_moved

    def forward(self, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of the chosen experts' outputs for `hidden` [tokens, width].

        `experts` and their `weights` are [tokens, experts_per_token].
        """
        activations = self._activate(self.up(hidden[:, None], experts))
        outputs = self.down(activations, experts)

        # The experts' outputs are added as whole vectors. A compiled CPU program would run
        # `.sum(1)` as a separate short sum for every channel.
        weighted = (outputs * weights[:, :, None]).unbind(1)
        total = weighted[0]
        for output in weighted[1:]:
            total = total + output
        return total


def _take_projection(
    original: Any, name: str, placement: Placement, *, has_input_per_expert: bool
) -> Any:
    """Pack one projection of a layer of experts, and free its weight in the `original` module."""
    weight = getattr(original, name)
    if original.is_transposed:
        weight = weight.mT
    bias = getattr(original, f"{name}_bias") if original.has_bias else None
    projection = placement.backend.pack_experts(
        weight,
        bias,
        placement.precision,
        experts_per_token=_experts_per_token(original),
        has_input_per_expert=has_input_per_expert,
    )
    setattr(original, name, None)
    return projection


class ExpertTally:
    """Counts the distinct experts that each layer of a model read in its last forward pass."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        # A packed layer's kernel keeps its own count. The other layers are counted by a hook.
        self._packed_layers = [
            module for module in model.modules() if isinstance(module, PackedExperts)
        ]
        self._count_by_unpacked_layer = {
            module: torch.zeros((), device=device)
            for module in model.modules()
            if is_layer_of_experts(module)
        }

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the experts of the forward passes within this context.

        Only unpacked layers need a hook for that. A packed layer's kernel always counts them.
        """
        with ExitStack() as hooks:
            for layer in self._count_by_unpacked_layer:
                hooks.enter_context(layer.register_forward_pre_hook(self._count))
            yield

    def mean(self) -> Tensor | None:
        """Return the mean of the layers' counts, or None for a model without experts."""
        counts = [layer.up.distinct for layer in self._packed_layers]
        counts += self._count_by_unpacked_layer.values()
        return torch.stack(counts).mean() if counts else None

    def _count(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Count the distinct values in a layer's second argument, which is the chosen experts."""
        if len(inputs) < 2:
            return
        # Sorting is used because `torch.unique` returns a varying shape, which a CUDA graph cannot
        # capture.
        ordered = inputs[1].flatten().sort().values
        changes = (ordered.diff() != 0).sum()
        self._count_by_unpacked_layer[module].copy_(1 + changes)
