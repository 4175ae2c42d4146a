"""TEMPORARY: the old names."""

from typing import Any

from eagle.backends.devices import find_device as find_device
from eagle.backends.devices import hardware_of
from eagle.models.pool_size import bytes_per_token as bytes_per_token


def quantizing_obstacle(placement: Any, kernels: str, is_tuned: bool = True) -> str | None:
    return placement.quantizing_obstacle(is_tuned=is_tuned)


def memory_of(device: Any) -> int:
    return hardware_of(device).available_memory()
