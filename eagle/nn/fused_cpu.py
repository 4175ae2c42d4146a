"""`DecoderLayer.forward` over a cache on a CPU, as one program of compiled steps for all layers.

layer.py defines the layer, and the tests compare this file with it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle.kernels.cpu import elementwise as steps
from eagle.kernels.cpu.attention import attend
from eagle.kernels.cpu.block import describe_block
from eagle.kernels.cpu.matmul import Product
from eagle.kernels.cpu.program import Program
from eagle.nn.architecture import Architecture
from eagle.nn.cache import CachedAttention

_NOTHING = -1


class FusedLayers:
    def __init__(self, layers: Sequence[Any], shape: Architecture) -> None:
        self._layers, self._shape = layers, shape
        self._frequencies = torch.tensor(shape.rope.frequencies, dtype=torch.float32, device="cpu")
        # There is one program for each choice of taps.
        self._programs: dict[tuple[int, ...], Program] = {(): self._program(())}

    @staticmethod
    def suits(layers: torch.nn.Module) -> bool:
        products = [part.product for part in layers.modules() if hasattr(part, "product")]
        return bool(products) and all(isinstance(product, Product) for product in products)

    def __call__(
        self, inputs: Tensor, cached: CachedAttention, taps: Sequence[int]
    ) -> list[Tensor]:
        if (key := tuple(taps)) not in self._programs:
            self._programs[key] = self._program(key)
        layout, mask = cached.layout, cached.layout.mask
        if mask.visible.shape[:2] != inputs.shape[:2] or len(layout.lengths) != len(inputs):
            raise IndexError("the tokens, the mask and the cache have different sizes")
        depths, visible = mask.depths.contiguous(), mask.visible.contiguous()
        block = describe_block(layout.lengths, depths, visible, layout.table, cached.tensor)
        output = self._programs[key].run(inputs, block)
        return list(output.chunk(len(key) + 1, -1)) if key else [output]

    def _program(self, taps: tuple[int, ...]) -> Program:
        shape, width = self._shape, self._shape.hidden_size
        program, eps = Program(width, width * (len(taps) + 1)), steps.float_bits(shape.norm_eps)
        hidden, normed, update = (program.buffer(name, width) for name in ("sum", "norm", "update"))
        qkv = program.buffer("qkv", (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        mixed = program.buffer("mixed", shape.heads * shape.head_dim)
        gate_up = program.buffer("gate_up", 2 * shape.intermediate_size)
        gated = program.buffer("gated", shape.intermediate_size)
        rotation = program.buffer("rotation", shape.head_dim)
        rope = (
            len(self._frequencies),
            self._frequencies.data_ptr(),
            steps.float_bits(shape.rope.amplitude),
        )
        program.add(steps.angles(), rotation, *rope)

        def add_and_norm(norm: object, *, first: bool = False) -> None:
            terms = (program.input, _NOTHING) if first else (hidden, update)
            program.add(
                steps.add_and_normalize(), *terms, hidden, normed, width, _weight(norm), eps
            )

        for index, (layer, window) in enumerate(zip(self._layers, shape.windows, strict=True)):
            attention, mlp = layer.self_attn, layer.mlp
            add_and_norm(layer.input_layernorm, first=index == 0)
            if index in taps:
                program.add(steps.keep(), hidden, program.output, taps.index(index) * width, width)
            attention.qkv_proj.product.add_to(program, normed, qkv)
            norms = _weight(attention.q_norm), _weight(attention.k_norm)
            program.add(steps.rotate_and_store(), qkv, rotation, index, shape.heads, *norms, eps)
            program.add(attend(), qkv, mixed, index, shape.heads, window or 0)
            attention.o_proj.product.add_to(program, mixed, update)
            add_and_norm(layer.post_attention_layernorm)
            mlp.gate_up_proj.product.add_to(program, normed, gate_up)
            program.add(steps.gate(), gate_up, gated, shape.intermediate_size)
            mlp.down_proj.product.add_to(program, gated, update)
        add_and_norm(None)
        program.add(steps.keep(), hidden, program.output, len(taps) * width, width)
        return program


def _weight(norm: object) -> int:
    """Return the address of a norm's weight, or 0 if the layer has no such norm."""
    return norm.weight.data_ptr() if isinstance(norm, torch.nn.RMSNorm) else 0
