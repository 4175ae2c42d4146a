"""Compile every Triton kernel for GPUs that need not be there, and check their shared memory."""

import sys
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from eagle.backends.cuda.kernels import attention, elementwise, quantized, trees
from eagle.core.tree_mask import TreeMask
from eagle.nn.quantized.matrix import QuantizedMatrix

INLINED = {"_accumulate", "_next_best", "_load_weights", "_values_of"}
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448}


def launch_all(is_full):
    types = [torch.bfloat16, torch.float16, torch.float32]
    cases = [(torch.bfloat16, 256, 60, 512)]
    cases += product(types, [64, 128, 256, 512], [1, 60], [None]) if is_full else []
    for dtype, size, tokens, window in cases:
        query, key, value = torch.zeros(1, 12, tokens, size, dtype=dtype).split([8, 2, 2], 1)
        pages, table = query.new_zeros(4, 2, 2, 32, size), torch.zeros(1, 4, dtype=torch.long)
        mask, sinks = (
            TreeMask.causal(1, tokens, query.device),
            query.new_zeros(8) if window else None,
        )
        attention.tree_attention(query, key, value, pages, table, table[:, 0], mask, window, sinks)
    states, ids = torch.zeros(1, 8, 60, 128, dtype=torch.bfloat16), torch.zeros(1, 10).long()
    elementwise.add_and_norm(wide := states.new_zeros(60, 4096), wide, wide[0], 1e-5)
    elementwise.gate(states.new_zeros(60, 2 * 14336))
    elementwise.rotate(
        states, *elementwise.cos_and_sin(ids.repeat(1, 6), torch.zeros(128), 1.0, states.dtype)
    )
    children, scores = trees.best_children(torch.zeros(1, 10, 32000), torch.arange(32000), 10)
    trees.expand(ids, ids.float(), children, scores, 11)
    trees.subtree(many := ids.repeat(1, 51), many, many.float(), ids.repeat(1, 6), 6, -1.0)
    trees.below(ids, torch.ones(1, 10, 10, dtype=torch.bool), ids, 1)
    cases = [("int4", torch.bfloat16)]
    cases += product(["int4", "int8", "fp4", "fp8"], types) if is_full else []
    for code_type, dtype in cases:
        codes = torch.zeros(64, 2048 if "4" in code_type else 4096, dtype=torch.uint8)
        matrix = QuantizedMatrix(code_type, codes, torch.zeros(64, 128), 32, torch.zeros(64, 128))
        quantized.multiply(inputs := torch.zeros(60, 4096, dtype=dtype), matrix, None)
    quantized.dequantize(inputs, matrix)
    routing = quantized.Routing(ids[0], ids[0, :2], rows_per_input=2)
    quantized.multiply_by_experts(inputs, matrix.map_rows(lambda part: part[None]), None, routing)


def main(is_full, *architectures):
    run, needs = triton.JITFunction.run, {}

    def only_compile(kernel, *arguments, grid, warmup, **options):
        shared = run(kernel, *arguments, grid=grid, warmup=True, **options).metadata.shared
        needs[kernel.__name__] = max(shared, needs.get(kernel.__name__, 0))

    triton.JITFunction.run = only_compile
    for number in architectures:
        driver = SimpleNamespace(
            get_current_target=lambda number=number: GPUTarget("cuda", number, 32),
            get_current_device=lambda number=number: number,
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        needs.clear()
        launch_all(is_full)
        print(f"sm_{number}", needs)
        found = (vars(module).items() for module in (attention, elementwise, quantized, trees))
        kernels = {n for own in found for n, each in own if isinstance(each, triton.JITFunction)}
        assert kernels - needs.keys() == INLINED
        assert max(needs.values()) <= SHARED_BYTES[number]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
