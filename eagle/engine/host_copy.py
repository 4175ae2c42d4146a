"""Copy tensors to the host, without waiting for any work that is queued after the copy."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from eagle.backends.devices import hardware_of
from eagle.core.tensors import map_tensors

T = TypeVar("T")


class HostCopy(Generic[T]):
    """Starts a copy when it is created, and waits for that copy in `read`."""

    def __init__(self, value: T, device: torch.device) -> None:
        """`value` is a tensor on `device`, or nested tuples and dataclasses of such tensors."""
        self._has_tensors = False
        self._value = map_tensors(self._start_copy, value)
        self._wait: Callable[[], None] | None = None
        if self._has_tensors:
            self._wait = hardware_of(device).fence()

    def read(self) -> T:
        if self._wait:
            self._wait()
        return self._value

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._has_tensors = True
        return tensor.to("cpu", non_blocking=True, copy=True)
