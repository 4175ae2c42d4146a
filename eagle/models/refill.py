"""Overwrite the weights of a loaded model, where they lie.

Compiled programs and CUDA graphs hold the addresses of the weights, so new values are written into
the old memory. Loading has replaced some of the model's modules with packed ones, which no longer
say what tensors they were made from. So the same model without weights, its *blueprint*, supplies
the names.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from eagle.core.tensors import holds_exactly
from eagle.models.hf.experts import PackedExperts
from eagle.nn.linear import PackedLinear
from eagle.nn.weights import stored_parts

# A `NewTensor` takes a tensor's name in the blueprint, and returns its new value. It returns None
# for a tensor that is computed and never stored, as RoPE's frequencies are.
NewTensor = Callable[[str], Tensor | None]


@torch.inference_mode()
def refill(model: nn.Module, blueprint: nn.Module, new_tensor: NewTensor, like: Tensor) -> bool:
    """Give `model` new weights. `like` has the type and the device in which the model computes.

    Return whether any weights had to move to new memory, because their type could not hold them.
    """
    has_moved = False
    joiner = _Joiner()
    for path, empty_module in blueprint.named_modules():
        tensors = _tensors_of(path, empty_module, new_tensor, joiner)
        if not tensors:
            continue
        module = model.get_submodule(path)
        if isinstance(module, PackedLinear):
            has_moved |= _refill_linear(module, empty_module, tensors, like)
        elif isinstance(module, PackedExperts):
            has_moved |= module.refill({name: tensors[name].to(like.device) for name in tensors})
        else:
            for attribute, tensor in tensors.items():
                has_moved |= _overwrite(module, attribute, tensor, like.dtype)
    return has_moved


def _tensors_of(
    path: str, empty_module: nn.Module, new_tensor: NewTensor, joiner: "_Joiner"
) -> dict[str, Tensor]:
    """Return the new value of each tensor that belongs directly to a module, by its attribute."""
    tensors = {}
    for attribute, empty_parts in stored_parts(path, empty_module):
        parts = [part for part in map(new_tensor, empty_parts) if part is not None]
        if parts:
            tensors[attribute] = joiner.join(attribute, parts)
    return tensors


class _Joiner:
    """Joins the parts of a `FusedLinear`. It reuses its memory, as new memory is slow to touch."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Tensor] = {}

    def join(self, attribute: str, parts: list[Tensor]) -> Tensor:
        """Return the joined parts. The result is overwritten by a later call with equal sizes."""
        if len(parts) == 1:
            return parts[0]
        key = (attribute, *((part.shape, part.dtype, part.device) for part in parts))
        self._results[key] = torch.cat(parts, out=self._results.get(key))
        return self._results[key]


def _refill_linear(
    layer: PackedLinear, empty_layer: nn.Module, tensors: dict[str, Tensor], like: Tensor
) -> bool:
    weight = tensors["weight"].to(like.device)
    if not isinstance(empty_layer, nn.Linear):
        weight = weight.T  # GPT-2's Conv1D is a linear layer whose weight is transposed.

    bias = tensors["bias"].to(like.device) if "bias" in tensors else None
    # A layer inside a transformers model also keeps its bias as an attribute, for the model's code.
    visible_bias = getattr(layer, "bias", None)
    if visible_bias is not None:
        visible_bias.copy_(bias)
    return layer.refill(weight, bias)


def _overwrite(module: nn.Module, attribute: str, values: Tensor, dtype: torch.dtype) -> bool:
    """Copy `values` into a module's tensor. Return whether that tensor had to move."""
    tensor: Any = getattr(module, attribute)
    # A transformers model may see a stand-in for its embeddings, which keeps the real `table`.
    tensor = getattr(tensor, "table", tensor)

    # An embedding table is kept in a narrower type than the model's only while that loses nothing.
    is_narrow = isinstance(module, nn.Embedding) and tensor.itemsize < dtype.itemsize
    if is_narrow and not holds_exactly(tensor.dtype, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = values.to(tensor.device, dtype, copy=True)
        return True
    tensor.copy_(values)
    return False
