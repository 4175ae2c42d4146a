"""The constants of a traced program, and how to compute them again from updated weights.

A constant is a tensor that does not depend on the token. The program holds only its address. So
when the model's weights have been overwritten, every operation that made a constant is run again,
in the original order, and its new result is written over the old one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from eagle.errors import require


class Constants:
    """Runs the operations that make a trace's constants, and keeps them for `refresh`."""

    def __init__(self) -> None:
        self._refreshers: list[Callable[[], object]] = []
        self._own_addresses: set[int] = set()  # These are the storages that `compute` has made.

    def compute(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an ATen operation on tensors that do not depend on the token."""
        result = operation(*args, **kwargs)
        input_addresses = {_address_of(tensor) for tensor in _tensors_in((args, kwargs))}
        result_addresses = {_address_of(tensor) for tensor in _tensors_in(result)}

        if operation._schema.is_mutable:
            # An operation in place is repeated only on the trace's own tensors, which an earlier
            # refresher resets. Repeating it on a buffer of the model would change the model.
            if result_addresses <= self._own_addresses:
                self.on_refresh(partial(operation, *args, **kwargs))
        elif result_addresses - input_addresses:  # A view follows its base without any help.
            self._own_addresses |= result_addresses
            # The model may later reshape a result in place, so separate views of them are kept.
            results = [tensor.detach() for tensor in _tensors_in(result)]
            self.on_refresh(partial(_compute_again, results, operation, args, kwargs))
        elif isinstance(result, bool | int | float):
            self.on_refresh(partial(_require_same_number, result, operation, args, kwargs))
        return result

    def float32_copy(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` in float32, which `refresh` copies again."""
        copy = tensor.to(torch.float32, copy=True)
        self.on_refresh(partial(copy.copy_, tensor.detach()))
        return copy

    def on_refresh(self, refresher: Callable[[], object]) -> None:
        """Have `refresh` call `refresher`, after all that has been computed so far."""
        self._refreshers.append(refresher)

    @torch.inference_mode()
    def refresh(self) -> None:
        for refresher in self._refreshers:
            refresher()


def _compute_again(
    results: list[Tensor], operation: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    new_results = _tensors_in(operation(*args, **kwargs))
    for result, new_result in zip(results, new_results, strict=True):
        result.copy_(new_result)


def _require_same_number(number: float, operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Check a number that the model read out of a tensor. The trace cannot tell where it went."""
    require(
        operation(*args, **kwargs) == number,
        "this model's code reads a weight as a Python number, which an update cannot change in its "
        'compiled layers; load it with kernels="plain"',
    )


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
