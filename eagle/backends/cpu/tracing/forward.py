"""Trace a model's forward pass, with compiled steps for its products, attention and recurrence.

A caller runs its model on one dummy token inside `TracedForward.recording`. The model's layers must
call the `TracedForward` for attention and recurrence, where a token reads other tokens.
`TracedForward.program` then gives a program, which is a list of calls of compiled kernels, called
*steps*. `run_over` runs that program on real tokens and a real cache.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eagle.backends.cpu.kernels import copies, recurrent
from eagle.backends.cpu.kernels.attention import attend, merge_segments, workspace_floats
from eagle.backends.cpu.kernels.block import describe_block
from eagle.backends.cpu.kernels.matmul import Product
from eagle.backends.cpu.kernels.picking import PICKS_WIDTH
from eagle.backends.cpu.kernels.program import Buffer, Program
from eagle.backends.cpu.tracing.lowering import lower
from eagle.backends.cpu.tracing.trace import Trace
from eagle.errors import Unsupported, require
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.linear import product_observer


class TracedForward:
    """Stands in for attention and recurrence while a model runs on the one token that is traced.

    `__call__` (attention), `convolve` and `scan` each record the compiled steps that will do the
    real work. They return zeros of the right shape, so that the model can go on.
    """

    def __init__(self, layers: AttentionLayers) -> None:
        self._layers = layers
        self._trace = Trace()
        self._programs: dict[Hashable, Program] = {}
        # `cache.tensors` lists the tensors of keys and values, then a pair of tensors for the
        # convolutions, and then a pair for the scans. Each index below is where a pair starts.
        num_kv_tensors = len(layers.planes)  # This dict has one item for each such tensor.
        self._convolution_tensor_index = num_kv_tensors
        self._scan_tensor_index = num_kv_tensors + 2

    @contextmanager
    def recording(self, source: Tensor) -> Iterator[None]:
        """Record what is computed from `source`, which is one token's input to a program."""
        self._trace.track(source)
        self._source = source
        observing = product_observer.set(self._record_product)
        try:
            with torch.inference_mode(), self._trace:
                yield
        finally:
            product_observer.reset(observing)

    def as_ids(self, tensor: Tensor) -> Tensor:
        """Turn a program's input [..., 1], which is always float32, into token ids [...]."""
        # A program holds even integers as float32, and cannot round. So the trace refuses
        # `.long()`, but records `copy_` as a plain copy. That is exact for these whole numbers.
        ids = torch.zeros(tensor.shape[:-1], dtype=torch.long)
        return ids.copy_(tensor[..., 0])

    def program(
        self, key: Hashable, source: Tensor, results: Callable[[], list[Tensor]]
    ) -> Program:
        """Return the program that maps the traced tensor `source` to the `results`.

        The program's output is the results, joined along their last axis. It is built only once for
        each `key`, and `results` is called only then.
        """
        if key not in self._programs:
            with torch.inference_mode(), self._trace:
                parts = results()
                joined = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
                output = self._trace.as_whole_buffer(joined)
            source_memory = self._trace.track(source)
            output_memory = self._trace.track(output)
            self._programs[key] = lower(self._trace.records, source_memory, output_memory)
        return self._programs[key]

    def refresh(self) -> None:
        """Bring the programs up to date with weights that have been overwritten in place."""
        self._trace.constants.refresh()

    @property
    def positions(self) -> Tensor:
        """A tensor [1, 1] that stands for the token's position in its text."""

        def add_steps(program: Program, source: Buffer, target: Buffer) -> None:
            program.add(copies.write_positions(), target)

        # `record_call` requires a `source` tensor, although writing the positions reads no input.
        # The program's input, `self._source`, is passed only to fill that argument.
        placeholder = torch.zeros(1, 1, dtype=torch.long)
        return self._trace.record_call(add_steps, source=self._source, result=placeholder)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Record one layer's attention. The arguments are [1, heads, 1, head_dim]."""
        rows, heads, tokens, _ = query.shape
        key_rows, _, key_tokens, _ = key.shape
        # The trace runs on a single token. A model that inserts extra tokens cannot be compiled.
        is_one_token = rows == tokens == key_rows == key_tokens == 1
        require(is_one_token, "it adds tokens", Unsupported)

        # Several layers share one tensor of the cache. A *plane* is a slice of that tensor, which
        # holds one layer's keys or its values. `plane` is the index of this layer's keys.
        tensor_name, plane = self._layers.places[layer]
        tensor_names = list(self._layers.planes)
        tensor_index = tensor_names.index(tensor_name)

        shape = self._layers.shapes[layer]
        window = shape.window or 0
        sinks = 0 if shape.sinks is None else shape.sinks.data_ptr()

        def add_steps(program: Program, source: Buffer, target: Buffer) -> None:
            program.add(copies.store_keys_and_values(), source, tensor_index, plane, heads)
            for step in (attend(), merge_segments()):
                program.add(step, source, target, tensor_index, plane, heads, window, sinks)

        inputs = torch.cat([query, key, value], 1)
        return self._trace.record_call(add_steps, inputs, torch.zeros(query.shape))

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Record one layer's short causal convolution.

        `weight` is [channels, kernel size]. Its first column multiplies the oldest token.
        """
        if bias is None:
            bias = torch.zeros(len(weight))
        # The compiled step reads one tensor [1 + kernel size, channels]. Row 0 is the bias, and the
        # other rows are the weights, from the newest token to the oldest.
        bias_and_weights = torch.cat([bias[None], weight.T.flip(0)])
        cache_tensor_index = self._convolution_tensor_index

        # The program keeps this closure, and so keeps `bias_and_weights` alive at its address.
        def add_steps(program: Program, source: Buffer, target: Buffer) -> None:
            step = recurrent.convolve()
            weights_address = bias_and_weights.data_ptr()
            program.add(step, source, target, cache_tensor_index, layer, weights_address)

        return self._trace.record_call(add_steps, inputs, torch.zeros(inputs.shape))

    def scan(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        """Record one layer's recurrence. The arguments mean the same as in `Recurrent.scan`."""
        cache_tensor_index = self._scan_tensor_index
        key_heads = key.shape[2]
        value_dim = value.shape[3]
        has_gate = gate is not None

        def add_steps(program: Program, source: Buffer, target: Buffer) -> None:
            step = recurrent.scan()
            program.add(
                step, source, target, cache_tensor_index, layer, key_heads, value_dim, has_gate
            )

        parts = [query, key, value, log_decay]
        if gate is not None:
            parts.append(gate)
        inputs = torch.cat([part.flatten() for part in parts])
        return self._trace.record_call(add_steps, inputs, torch.zeros(value.shape))

    def pick(self, picker: Any, logits: Tensor) -> Tensor:
        """Record that a `CpuPicker` finds the best tokens among `logits`, and return the picks."""
        return self._trace.record_call(picker.add_to, logits, torch.zeros(1, 1, PICKS_WIDTH))

    def _record_product(self, product: Any, inputs: Tensor, result: Tensor) -> None:
        """Record a `PackedLinear`'s call, which the trace cannot see because it bypasses torch."""
        # The product must have a compiled kernel. Its input must be a single token's vector, so a
        # model that inserts extra tokens besides the traced token is refused.
        is_supported = isinstance(product, Product) and inputs.numel() == product.inputs
        require(is_supported, "one of its products is not compiled, or adds tokens", Unsupported)
        self._trace.record_call(add_steps=product.add_to, source=inputs, result=result)


def run_over(program: Program, inputs: Tensor, cached: CachedAttention) -> Tensor:
    """Run a traced program on `inputs` [rows, tokens, width], with `cached`'s mask and cache."""
    layout = cached.layout
    mask = layout.mask
    # The kernels check no bounds, so sizes that disagree must be caught here.
    if mask.visible.shape[:2] != inputs.shape[:2] or len(layout.lengths) != len(inputs):
        raise IndexError("the tokens, the mask and the cache have different sizes")

    # `contiguous` may make copies, and the program gets only their addresses. These variables keep
    # the copies alive until it has run.
    depths = mask.depths.contiguous()
    visible = mask.visible.contiguous()
    # For a recurrent model, this tensor holds the cache page of each row's state. For other models
    # it holds something else, but no step reads it then.
    state_pages = cached.cache.per_row_tensors[-1]
    # The context tells the steps where to find the mask and the cache of this forward pass.
    context = describe_block(
        lengths=layout.lengths,
        depths=depths,
        visible=visible,
        table=layout.table,
        states=state_pages,
        tensors=cached.cache.tensors,
    )
    max_head_dim = max((head_dim for _, head_dim in cached.cache.layers.planes), default=0)
    return program.run(inputs, context, workspace_floats(layout.table.shape[1], max_head_dim))
