"""Trace a model's forward pass, with the compiled steps for its products and its token mixers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eagle.backends.cpu.kernels import copies, recurrent
from eagle.backends.cpu.kernels.attention import attend
from eagle.backends.cpu.kernels.block import describe_block
from eagle.backends.cpu.kernels.matmul import Product
from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.tracing.lowering import lower
from eagle.backends.cpu.tracing.trace import Trace
from eagle.errors import Unsupported, require
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.linear import PackedLinear


class TracedForward:
    """The `Mix` of the one token that is traced. Its results have the right shapes, and no more."""

    def __init__(self, model: nn.Module, layers: AttentionLayers) -> None:
        self._model, self._layers, self._trace = model, layers, Trace()
        self._programs: dict[Hashable, Program] = {}

    @contextmanager
    def recording(self, source: Tensor) -> Iterator[None]:
        """Record what is computed from `source`, which is one token's input to a program."""
        self._trace.marked(source)
        self._source = source
        with ExitStack() as stack, torch.inference_mode(), self._trace:
            for module in self._model.modules():
                if isinstance(module, PackedLinear):
                    stack.enter_context(module.register_forward_hook(self._multiplied))
            yield

    def as_ids(self, tensor: Tensor) -> Tensor:
        """A program's input is float32, also where it holds whole numbers."""
        return torch.zeros(tensor.shape[:-1], dtype=torch.long).copy_(tensor[..., 0])

    def program(
        self, key: Hashable, source: Tensor, results: Callable[[], list[Tensor]]
    ) -> Program:
        """Return the program that maps `source` to the `results`, side by side."""
        if key not in self._programs:
            trace = self._trace
            with torch.inference_mode(), trace:
                parts = results()
                joined = trace.whole(torch.cat(parts, -1) if len(parts) > 1 else parts[0])
            self._programs[key] = lower(trace.records, trace.marked(source), trace.marked(joined))
        return self._programs[key]

    @property
    def positions(self) -> Tensor:
        def add_to(program: Program, _: Buffer, target: Buffer) -> None:
            program.add(copies.positions(), target)

        return self._trace.call(add_to, self._source, torch.zeros(1, 1, dtype=torch.long))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape, (name, plane) = self._layers.shapes[layer], self._layers.places[layer]
        require(query.shape[::2] == key.shape[::2] == (1, 1), "it adds tokens", Unsupported)
        place = list(self._layers.planes).index(name), plane, query.shape[1]
        sinks = 0 if shape.sinks is None else shape.sinks.data_ptr()

        def add_to(program: Program, source: Buffer, target: Buffer) -> None:
            program.add(copies.store(), source, *place)
            program.add(attend(), source, target, *place, shape.window or 0, sinks)

        source = torch.cat([query, key, value], 1)
        return self._trace.call(add_to, source, torch.zeros(query.shape))

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        first = torch.zeros(len(weight)) if bias is None else bias
        weights, tensor = torch.cat([first[None], weight.T.flip(0)]), len(self._layers.planes)

        def add_to(program: Program, source: Buffer, target: Buffer) -> None:
            program.add(recurrent.convolve(), source, target, tensor, layer, weights.data_ptr())

        return self._trace.call(add_to, inputs, torch.zeros(inputs.shape))

    def scan(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        tensor, sizes = len(self._layers.planes) + 2, (key.shape[2], value.shape[3])

        def add_to(program: Program, source: Buffer, target: Buffer) -> None:
            program.add(recurrent.scan(), source, target, tensor, layer, *sizes, gate is not None)

        parts = [
            each.flatten() for each in (query, key, value, log_decay, gate) if each is not None
        ]
        return self._trace.call(add_to, torch.cat(parts), torch.zeros(value.shape))

    def _multiplied(self, module: Any, inputs: Sequence[Tensor], result: Tensor) -> None:
        product = module.product
        is_compiled = isinstance(product, Product) and inputs[0].numel() == product.inputs
        require(is_compiled, "one of its products is not compiled, or adds tokens", Unsupported)
        self._trace.call(product.add_to, inputs[0], result)


def run_over(program: Program, inputs: Tensor, cached: CachedAttention) -> Tensor:
    """Run a traced program on `inputs` [rows, tokens, width], under the mask and over the cache."""
    layout, mask, cache = cached.layout, cached.layout.mask, cached.cache
    if mask.visible.shape[:2] != inputs.shape[:2] or len(layout.lengths) != len(inputs):
        raise IndexError("the tokens, the mask and the cache have different sizes")
    depths, visible = mask.depths.contiguous(), mask.visible.contiguous()
    block = describe_block(
        layout.lengths, depths, visible, layout.table, cache.row_numbers[-1], cache.tensors
    )
    return program.run(inputs, block)
