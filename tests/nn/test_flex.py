"""Flex attention is compiled once for each signature, and checked in the type that it runs in.

dynamo traces and guards as it does on a GPU. Its graphs then run uncompiled, on the CPU.
"""

import random
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from eagle.backends.cuda import flex
from eagle.nn.ranges import Ranges, attend_in_tiles


@pytest.fixture
def compilations(monkeypatch):
    """The list of the graphs that dynamo has compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    compile_anything = torch.compile

    def compile_flex(function, **options):
        return compile_anything(function, **{"backend": backend} | options)

    monkeypatch.setattr(torch, "compile", compile_flex)
    yield graphs
    torch.compiler.reset()


def call_of(queries, context, sets, kv_heads=1, dtype=torch.float32):
    """Return a call's arguments. Its tensors are transposed, as a layer's are."""

    def heads(count, tokens):
        return torch.randn(1, tokens, count, 16, dtype=dtype).transpose(1, 2)

    ends = torch.randint(1, context + 1, (queries,))
    own = [(heads(kv_heads, queries), heads(kv_heads, queries)) for _ in range(sets)]
    keys_and_values = heads(kv_heads, context), heads(kv_heads, context)
    return heads(2, queries), Ranges(ends // 2, ends), keys_and_values, own


@pytest.mark.parametrize("kv_heads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_calls_of_any_lengths_share_one_compilation(compilations, kv_heads):
    attention = flex.FlexAttention()
    draw = random.Random(0)
    sizes = [(1, 1, 0), (128, 128, 0), (256, 256, 1), (2, 700, 3), (384, 5, 2), (512, 512, 0)]
    sizes += [(draw.randint(1, 600), draw.randint(1, 600), draw.randint(0, 2)) for _ in range(8)]
    for number, size in enumerate(sizes):
        call = call_of(*size, kv_heads)
        with torch.inference_mode() if number % 2 else torch.enable_grad():
            torch.testing.assert_close(attention(*call), attend_in_tiles(*call))
    assert len(compilations) == 1
    assert list(attention.step_downs) == []


def test_a_recomputed_layer_gets_its_gradients_from_one_compilation(compilations):
    attention = flex.FlexAttention()
    for size, trained in [((40, 40, 1), 0), ((300, 128, 0), 1), ((256, 256, 2), 0)]:
        query, ranges, context, own = call_of(*size)
        leaf = (query, context[0])[trained].requires_grad_()
        outputs = [
            checkpoint(attention, query, ranges, context, own, use_reentrant=False),
            attend_in_tiles(query, ranges, context, own),
        ]
        gradients = [torch.autograd.grad(output.square().sum(), leaf) for output in outputs]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert len(compilations) == 1
    assert list(attention.step_downs) == []


@pytest.mark.parametrize("broken", [torch.float32, torch.float16])
def test_a_kernel_that_is_wrong_in_one_type_steps_down_for_that_type(monkeypatch, caplog, broken):
    used_types = []

    def kernel(query, keys, values, block_mask, enable_gqa):
        used_types.append(query.dtype)
        visible = flex_attention.create_mask(
            block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, "cpu"
        )
        attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
        return attend(query, keys, values, visible) * (1.1 if query.dtype == broken else 1)

    monkeypatch.setattr(flex, "_compiled_kernel", lambda: kernel)
    attention = flex.FlexAttention()
    calls = [call_of(9, 9, 1, dtype=dtype) for dtype in (torch.bfloat16, broken)]
    for call in calls:
        attention(*call)
    used_types.clear()
    for call in calls:
        torch.testing.assert_close(attention(*call), attend_in_tiles(*call), atol=0.02, rtol=0)
    assert used_types == [torch.bfloat16]
    assert f"without flex attention for {str(broken).removeprefix('torch.')}" in caplog.text


def test_reaching_the_limit_steps_down_and_never_runs_uncompiled(compilations, monkeypatch):
    monkeypatch.setattr(flex, "_MAX_COMPILATIONS", 1)
    attention = flex.FlexAttention()
    call = call_of(9, 9, 0)
    attention(*call)
    monkeypatch.setattr(flex, "_MIN_BLOCKS", 1)  # A single block needs a compilation of its own.
    torch.testing.assert_close(attention(*call), attend_in_tiles(*call))
    assert [step.cause for step in attention.step_downs] == ["torch keeps compiling it anew"]
