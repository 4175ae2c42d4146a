"""Launch kernels on the device of their tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

_NO_DEVICE = -1  # `torch.cuda.device` does nothing for this index.


def on_its_device(
    launch: Callable[Concatenate[Tensor, P], T],
) -> Callable[Concatenate[Tensor, P], T]:
    """Make a function run with the GPU of its first argument as the current device.

    Triton launches on the current device, which is GPU 0 in every new thread.
    """

    @wraps(launch)
    def launch_on_device(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The tensor may be on the CPU, if the kernel runs in Triton's interpreter.
        device_index = first.device.index if first.is_cuda else _NO_DEVICE
        with torch.cuda.device(device_index):
            return launch(first, *args, **kwargs)

    return launch_on_device
