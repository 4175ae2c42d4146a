"""What the engine needs in order to replay a function as a graph of kernels."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

GraphReplay = Callable[[], object]  # Calling it launches all of a graph's kernels again.
# A `Capture` records the kernels that a function launches, and returns a `GraphReplay` of them.
Capture = Callable[[Callable[[], object]], GraphReplay]

# Only one thread at a time may patch `torch.cuda.is_current_stream_capturing`.
_PATCH_LOCK = threading.RLock()


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Pretend to this thread that a graph is being captured, so that it takes the same branches.

    Libraries call `torch.cuda.is_current_stream_capturing` to learn whether they may read from the
    device. For example, under a capture transformers runs a layer's experts as one batched matrix
    product. Otherwise it may use `grouped_mm`, which rounds differently and makes the host wait on
    most GPUs.
    """
    thread = threading.get_ident()
    with _PATCH_LOCK:
        is_really_capturing = torch.cuda.is_current_stream_capturing

        def is_capturing() -> bool:
            return threading.get_ident() == thread or is_really_capturing()

        torch.cuda.is_current_stream_capturing = is_capturing
        try:
            yield
        finally:
            torch.cuda.is_current_stream_capturing = is_really_capturing
