"""Capture functions as CUDA graphs and replay them, with one graph for each bucket of sizes.

Such a function takes tensors whose first axis is the rows, and uses at most one cache. It must not
read from the device or copy from the host, and it may change only the cache's scratch slots, so
that running it twice does no harm. Its results are valid until it is next run.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from eagle.backends.cuda.capture import Capture, CudaCapture, GraphReplay, as_if_capturing
from eagle.core.pages import PageStore
from eagle.core.static_shapes import FixedRows, StaticCache, bucket
from eagle.core.step_downs import StepDowns
from eagle.core.tensors import map_tensors
from eagle.engine.stopwatch import Stopwatch
from eagle.errors import first_line

T = TypeVar("T")
_SHORTEST_SPAN = 256  # The smallest bucket of cache slots.
_TOLERANCE = 16  # A replay may differ from the eager run by this many epsilons of its type.


@dataclass
class _Captured:
    """One function's input and output buffers, which its graphs for all contexts share."""

    inputs: Any
    buffers: list[Tensor]  # The tensors in `inputs`.
    outputs: Any = None
    replays: dict[int, GraphReplay] = field(default_factory=dict)  # By the span of cache slots.
    tables: dict[int, Tensor] = field(default_factory=dict)  # The cache's pages, by the span too.
    store: PageStore | None = None  # The graphs hold its addresses, so it must stay alive.
    version: int = 0  # The version of the store when the graphs were captured.


class Graphs:
    """A graph holds raw addresses of weights, so it is dropped together with its model."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._models = WeakKeyDictionary[Any, dict[Hashable, _Captured]]()
        self.fault: str | None = None  # Once it is set, every function runs eagerly.
        self.step_downs = StepDowns("the engine")

    def run(
        self,
        model: object,
        key: Hashable,  # All that the function depends on, other than the model and the inputs.
        function: Callable[..., T],
        inputs: tuple[Any, ...],
        stopwatch: Stopwatch,  # It is paused while a graph is captured.
        cache: StaticCache | None = None,
        scratch: int = 0,  # The scratch slots that the function uses.
    ) -> T:
        if self.fault:
            return function(*inputs)
        tensors: list[Tensor] = []
        given = inputs, cache and cache.row_numbers
        form = _flatten(given, tensors)
        rows, span = len(tensors[0]), 0
        functions = self._models.setdefault(model, {})
        if (key := (key, form, bucket(rows))) not in functions:
            buffers = map_tensors(_buffer_for, given)
            functions[key] = _Captured(buffers, _tensors(buffers))
        captured = functions[key]
        _fill(captured.buffers, tensors)
        if cache:
            span = bucket(max(cache.longest + scratch, _SHORTEST_SPAN))
            cache.make_fixed_room(bucket(rows), scratch)
            if span not in captured.tables:
                captured.tables[span] = _buffer_for(cache.table(span))
            _fill([captured.tables[span]], [cache.table(span)])
            if (captured.store, captured.version) != (cache.store, cache.store.version):
                captured.store, captured.version = cache.store, cache.store.version
                captured.replays = {}
        if span not in captured.replays:
            with stopwatch.phase(None):
                self._add(captured, function, cache, span)
            if self.fault:
                return function(*inputs)
        captured.replays[span]()
        if rows == bucket(rows):
            return captured.outputs
        return map_tensors(lambda each: each[:rows], captured.outputs)

    def _add(
        self,
        captured: _Captured,
        function: Callable[..., Any],
        cache: StaticCache | None,
        span: int,
    ) -> None:
        """Capture a graph, and compare its first replay with an eager run."""
        inputs, numbers = captured.inputs
        rows = FixedRows(numbers, captured.tables[span], span) if cache else None

        def run() -> Any:
            with cache.fixed(rows) if cache and rows else nullcontext():
                return function(*inputs)

        try:
            with as_if_capturing():
                expected = run()
            if captured.outputs is None:
                # The copies lie outside the graphs' memory pool, so no graph overwrites them.
                captured.outputs = map_tensors(torch.clone, expected)
            outputs = _tensors(captured.outputs)
            replay = self._capture(lambda: _copy(outputs, _tensors(run())))
            for each in outputs:
                each.zero_()
            replay()
            if all(map(_agree, outputs, _tensors(expected))):
                captured.replays[span] = replay
                return
            self.fault = "a replay differs from the eager run"
        except Exception as error:  # torch has no single class for what a capture refuses.
            self.fault = first_line(error)
        self._models.clear()
        self.step_downs.add("graphs", self.fault)


def graphs_on(device: torch.device) -> Graphs | None:
    return Graphs(CudaCapture(device)) if device.type == "cuda" else None


def _buffer_for(tensor: Tensor) -> Tensor:
    return tensor.new_empty(bucket(len(tensor)), *tensor.shape[1:])


def _fill(buffers: list[Tensor], tensors: list[Tensor]) -> None:
    rows = len(tensors[0])
    if rows == bucket(rows):
        _copy(buffers, tensors)
    else:  # The padding rows repeat the first row, and write to the cache what that row writes.
        _copy([each[:rows] for each in buffers], tensors)
        _copy([each[rows:] for each in buffers], [each[:1] for each in tensors])


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    error = _TOLERANCE * torch.finfo(ours.dtype).eps
    return torch.allclose(ours, theirs, error, error, equal_nan=True)


def _flatten(value: Any, tensors: list[Tensor]) -> Hashable:
    """Collect the tensors of nested tuples and dataclasses. Return their shapes and all else."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape[1:], value.dtype
    if isinstance(value, tuple) or is_dataclass(value):
        parts = value if isinstance(value, tuple) else vars(value).values()
        return tuple([_flatten(part, tensors) for part in parts])
    return value


def _tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _flatten(value, tensors)
    return tensors
