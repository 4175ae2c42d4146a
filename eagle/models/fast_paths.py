"""TEMPORARY: the old names."""

from typing import Any

from eagle.backends import self_check


def speed_up(decoder: Any, placement: Any) -> None:
    self_check.speed_up(decoder, placement.backend, placement.dtype)


def fast_paths(decoder: Any) -> list[str]:
    return decoder.kernel_names()
