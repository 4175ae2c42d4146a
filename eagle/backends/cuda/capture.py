"""Capture a function's GPU kernels as a CUDA graph, which launches them all in one call.

The function runs once on the capture's stream as a warm-up, and is then captured. It must run the
same code both times, which `as_if_capturing` ensures.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from eagle.backends.graph_capture import GraphReplay, as_if_capturing


class CudaCapture:
    """Captures functions as CUDA graphs on one GPU. The graphs share a pool of working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying one graph frees the cuBLAS workspace that the stream's other graphs use
        # (pytorch issue 193402). So every graph lives as long as this object, even if its capture
        # failed.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], object]) -> GraphReplay:
        """Capture `function`, and return a function that replays its kernels."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._warm_up(function)
            graph = self._capture(function)
        return graph.replay

    def _warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` once on the capture's stream.

        cuBLAS allocates a workspace at a stream's first call, and that must not be captured. The
        warm-up also raises an error if `function` reads a value back from the GPU, since such a
        read would invalidate the capture.
        """
        with as_if_capturing(), _refusing_reads():
            function()
        self._stream.synchronize()

    def _capture(self, function: Callable[[], object]) -> "torch.cuda.CUDAGraph":
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with _without_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                # Ending a broken capture may fail too, but the first error names the cause.
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph


@contextmanager
def _refusing_reads() -> Iterator[None]:
    """Make torch raise an error at any call that would wait for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, which could free another model's graphs and so break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
