"""Launch kernels on the device of their tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def on_its_device(
    launch: Callable[Concatenate[Tensor, P], T],
) -> Callable[Concatenate[Tensor, P], T]:
    """Triton uses the current device, which each thread has of its own and which starts as 0."""

    @wraps(launch)
    def guarded(first: Tensor, /, *others: P.args, **options: P.kwargs) -> T:
        with torch.cuda.device(first.device.index if first.is_cuda else -1):
            return launch(first, *others, **options)

    return guarded
