"""Capture functions as CUDA graphs, and replay them.

Launching each small kernel from Python takes longer than the GPU needs to run it. A graph records a
function's kernels once, and then launches them all in one call. It always reads and writes the same
addresses, so `Graphs.run` copies the inputs into fixed buffers before each replay. The number of
rows and the length of the context are rounded up to a `bucket`, with one graph for each bucket.
The rounded length is called the graph's *span*: the number of cache slots that it attends over.

A function that is run this way must follow these rules:

- The first axis of each of its tensors is the batch's rows, and it uses at most one cache.
- It never reads a tensor's values on the host, and never copies from the host.
- It changes nothing but the cache's scratch slots, so that running it twice does no harm.

Its results are valid only until the same function is run again.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from eagle.backends.graph_capture import Capture, GraphReplay, as_if_capturing
from eagle.core.pages import PageStore
from eagle.core.static_shapes import FixedRows, StaticCache, bucket
from eagle.core.step_downs import StepDowns
from eagle.core.tensors import map_tensors
from eagle.engine.stopwatch import Stopwatch
from eagle.errors import first_line

T = TypeVar("T")
_SHORTEST_SPAN = 256  # No graph attends over fewer cache slots than this.
_TOLERANCE = 16  # A replay may differ from the eager run by this many epsilons of its type.


@dataclass
class _Captured:
    """The buffers and graphs of one function at one bucketed batch size.

    There is one graph for each *span*, which is the number of cache slots that attention covers.
    """

    inputs: Any
    """The arguments and the cache's `per_row_tensors`, with buffers in place of the tensors."""
    buffers: list[Tensor]
    """The buffers inside `inputs`, as a flat list."""
    outputs: Any = None
    replays: dict[int, GraphReplay] = field(default_factory=dict)
    """The graphs, by the number of cache slots that each attends over."""
    page_tables: dict[int, Tensor] = field(default_factory=dict)
    """For each graph in `replays`, the buffer from which it reads the cache's page table."""
    store: PageStore | None = None
    """The graphs hold addresses inside this store, so this reference keeps the store alive."""
    store_version: int = 0


class Graphs:
    """All the CUDA graphs of a device. A model's graphs are freed together with the model."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._models = WeakKeyDictionary[Any, dict[Hashable, _Captured]]()
        # This says why a capture failed. Once it is set, every function runs without a graph.
        self.fault: str | None = None
        # If the graphs are ever switched off, this logs a warning and records the cause.
        self.step_downs = StepDowns(subject="the engine")

    def run(
        self,
        model: object,
        key: Hashable,
        function: Callable[..., T],
        inputs: tuple[Any, ...],
        stopwatch: Stopwatch,
        cache: StaticCache | None = None,
        scratch: int = 0,
    ) -> T:
        """Return `function(*inputs)` from a graph, which is captured first if it is new.

        `key` must identify everything that the function depends on, apart from `model` and
        `inputs`. `scratch` is the number of scratch slots that the function writes in `cache`. The
        time of a capture is kept out of `stopwatch`.
        """
        if self.fault:
            return function(*inputs)

        all_inputs = (inputs, cache.per_row_tensors if cache else None)
        tensors: list[Tensor] = []
        signature = _flatten(all_inputs, tensors)  # This call also fills `tensors`.
        rows = len(tensors[0])

        functions = self._models.setdefault(model, {})
        full_key = (key, signature, bucket(rows))
        if full_key not in functions:
            buffered_inputs = map_tensors(_buffer_for, all_inputs)
            functions[full_key] = _Captured(buffered_inputs, _tensors(buffered_inputs))
        captured = functions[full_key]

        _fill(captured.buffers, tensors)
        # The span is the length of the context, rounded up to a bucket.
        span = _prepare_cache(captured, cache, rows, scratch) if cache else 0
        if span not in captured.replays:
            with stopwatch.phase(None):  # The time inside is not counted.
                self._add_graph(captured, function, cache, span)
            if self.fault:
                return function(*inputs)

        captured.replays[span]()
        if rows == bucket(rows):
            return captured.outputs
        return map_tensors(lambda output: output[:rows], captured.outputs)

    def forget(self) -> None:
        """Capture every graph again at its next use, because weights have moved to new memory."""
        self._models.clear()

    def _add_graph(
        self,
        captured: _Captured,
        function: Callable[..., Any],
        cache: StaticCache | None,
        span: int,
    ) -> None:
        """Capture the graph for one `span`, and compare its first replay with an eager run.

        If capturing fails or the two differ, all graphs are switched off for good.
        """
        inputs, per_row_tensors = captured.inputs

        def run() -> Any:
            if cache is None:
                return function(*inputs)
            # Make the cache read its rows' lengths and pages from the graph's input buffers.
            with cache.fixed(FixedRows(per_row_tensors, captured.page_tables[span], span)):
                return function(*inputs)

        try:
            with as_if_capturing():
                expected = run()
            if captured.outputs is None:
                # The graphs share a memory pool. These clones lie outside it, so that replaying
                # another graph cannot overwrite them.
                captured.outputs = map_tensors(torch.clone, expected)
            outputs = _tensors(captured.outputs)
            replay = self._capture(lambda: _copy(outputs, _tensors(run())))

            # Clearing the outputs first exposes a replay that writes nothing.
            for output in outputs:
                output.zero_()
            replay()
            if all(map(_agree, outputs, _tensors(expected))):
                captured.replays[span] = replay
                return
            self.fault = "a replay differs from the eager run"
        except Exception as error:  # torch raises many kinds of error for what it cannot capture.
            self.fault = first_line(error)
        self._models.clear()
        self.step_downs.add("graphs", self.fault)


def _prepare_cache(captured: _Captured, cache: StaticCache, rows: int, scratch: int) -> int:
    """Copy the cache's page table into a buffer. Return how many slots attention must cover."""
    span = bucket(max(cache.longest + scratch, _SHORTEST_SPAN))
    cache.make_room_for_graph(bucket(rows), scratch)
    table = cache.table(span)
    if span not in captured.page_tables:
        captured.page_tables[span] = _buffer_for(table)
    _fill([captured.page_tables[span]], [table])

    has_moved = captured.store is not cache.store or captured.store_version != cache.store.version
    if has_moved:
        # The graphs hold the old addresses of the keys and values, and must be captured again.
        captured.store = cache.store
        captured.store_version = cache.store.version
        captured.replays = {}
    return span


def _buffer_for(tensor: Tensor) -> Tensor:
    """Return an empty tensor like `tensor`, with its rows rounded up to a bucket."""
    return tensor.new_empty(bucket(len(tensor)), *tensor.shape[1:])


def _fill(buffers: list[Tensor], tensors: list[Tensor]) -> None:
    """Copy each tensor into its buffer, and fill any further rows with copies of the first row.

    Such a padding row writes exactly what the first row writes to the cache, so it does no harm.
    """
    rows = len(tensors[0])
    if rows == bucket(rows):
        _copy(buffers, tensors)
        return
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer[:rows].copy_(tensor)
        buffer[rows:].copy_(tensor[:1])


def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def _agree(replayed: Tensor, expected: Tensor) -> bool:
    """Say whether a graph's output equals the eager run's, up to rounding."""
    if not replayed.is_floating_point():
        return torch.equal(replayed, expected)
    tolerance = _TOLERANCE * torch.finfo(replayed.dtype).eps
    return torch.allclose(replayed, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _flatten(value: Any, tensors: list[Tensor]) -> Hashable:
    """Append every tensor inside nested tuples and dataclasses to `tensors`.

    Return a signature of `value`: the same nesting, with each tensor replaced by its type and the
    shape of one row. Two values with equal signatures can use the same graph.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape[1:], value.dtype
    if isinstance(value, tuple) or is_dataclass(value):
        parts = value if isinstance(value, tuple) else vars(value).values()
        return tuple([_flatten(part, tensors) for part in parts])
    return value


def _tensors(value: Any) -> list[Tensor]:
    """Return every tensor inside nested tuples and dataclasses."""
    tensors: list[Tensor] = []
    _flatten(value, tensors)
    return tensors
