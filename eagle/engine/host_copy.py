"""Copy tensors to the host, without waiting for the work that is queued after them."""

from typing import Generic, TypeVar

import torch

from eagle.core.tensors import map_tensors

T = TypeVar("T")


class HostCopy(Generic[T]):
    def __init__(self, value: T, device: torch.device) -> None:
        """`value` is a tensor, or nested tuples and dataclasses of them."""
        self._copied, self._is_empty = None, True
        self._value = map_tensors(self._copy, value)
        if device.type == "cuda" and not self._is_empty:
            self._copied = torch.cuda.current_stream(device).record_event()

    def read(self) -> T:
        if self._copied:
            self._copied.synchronize()
        return self._value

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._is_empty = False
        return tensor.to("cpu", non_blocking=True, copy=True)
