"""Capture a function's GPU kernels as a CUDA graph, which launches them all in one call.

A function runs once on the capture's stream as a warm-up, and is then captured. It must run the
same code both times, which `as_if_capturing` sees to.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

GraphReplay = Callable[[], object]
Capture = Callable[[Callable[[], object]], GraphReplay]
_PRETENDING = threading.RLock()  # It is held while torch's function is replaced.


class CudaCapture:
    """All its graphs share one pool of working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying one graph frees the cuBLAS workspace that the stream's other graphs use
        # (pytorch issue 193402). So every graph, even a failed one, lives as long as this object.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], object]) -> GraphReplay:
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # cuBLAS allocates a workspace at a stream's first call, which must not be captured.
            # This run also finds any read from the device, which would invalidate the capture.
            with as_if_capturing(), _refusing_reads():
                function()
            self._stream.synchronize()
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            with _without_garbage_collection():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    function()
                except BaseException:
                    with suppress(RuntimeError):  # The first error names the cause.
                        graph.capture_end()
                    raise
                graph.capture_end()
        return graph.replay


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Tell this thread's code that a graph is being captured, so that it runs what a graph will.

    Libraries ask torch that in order to avoid reading from the device. transformers then runs a
    layer's experts as one batched product. Otherwise it may use `grouped_mm`, which on most GPUs
    waits for the device, and which also rounds differently.
    """
    thread = threading.get_ident()
    with _PRETENDING:
        is_capturing = torch.cuda.is_current_stream_capturing

        def pretend() -> bool:
            return threading.get_ident() == thread or is_capturing()

        torch.cuda.is_current_stream_capturing = pretend
        try:
            yield
        finally:
            torch.cuda.is_current_stream_capturing = is_capturing


@contextmanager
def _refusing_reads() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting another model's graphs in the middle of a capture would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
