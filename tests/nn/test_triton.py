"""The Triton kernels against their definitions: `pytest -m cuda`.

With Triton installed, `TRITON_INTERPRET=1 pytest tests/nn/test_triton.py` runs them on a CPU.
"""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.core.tree_mask import TreeMask
from eagle.nn.cache import CachedAttention
from eagle.nn.elementwise import PLAIN_OPS
from tests import support

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else pytest.mark.cuda
TYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)


@pytest.fixture
def kernels():
    return pytest.importorskip("eagle.nn.triton_ops")


def assert_close(ours, theirs, dtype):
    error = max(2e-5, 8 * torch.finfo(dtype).eps)
    torch.testing.assert_close(ours, theirs, atol=error, rtol=error)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("rows", "tokens", "size"), [(1, 1, 128), (3, 5, 24)])
def test_each_elementwise_kernel_equals_its_definition(kernels, dtype, rows, tokens, size):
    def random(*shape):
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    heads = random(rows, tokens, 13, size).transpose(1, 2)[:, :11]
    inputs = {
        "rotate": (heads, *random(2, rows, 1, tokens, size)),
        "gate": (random(rows, tokens, 18 * size),),
        "add_and_norm": (*random(2, rows, tokens, 9 * size), random(9 * size), 1e-5),
    }
    for name, arguments in inputs.items():
        ours, theirs = (getattr(ops, name)(*arguments) for ops in (kernels.TRITON_OPS, PLAIN_OPS))
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("group", "size"), [(4, 128), (3, 24)])
@settings(max_examples=12)
@given(lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3), data=st.data())
def test_tree_attention_equals_dense_masked_attention(
    kernels, toy, dtype, group, size, lengths, data
):
    rows, nodes = len(lengths), data.draw(st.sampled_from([1, 2, 9, 70]))
    parents = (torch.rand(rows, nodes) * torch.arange(nodes)).long().to(DEVICE)
    tree = TreeMask.of_tree(parents, nodes)
    level = tree.below(parents[:, -2:], nodes)  # As in drafting, it has more slots than tokens.
    mask = data.draw(st.sampled_from([tree, level, TreeMask.causal(rows, nodes, DEVICE)]))
    shape = replace(toy.target.shape, heads=2 * group, kv_heads=2, head_dim=size, windows=(None,))
    like, tokens = torch.empty(0, device=DEVICE, dtype=dtype), mask.visible.shape[1]
    inputs = like.new_empty(rows, tokens, 2 * group + 4, size).normal_().transpose(1, 2)
    results = []
    for kind in (kernels.TritonAttention, CachedAttention):
        cache = support.random_cache(shape, lengths, like, kind)
        mixed = cache.attention(mask)(0, *inputs.split([2 * group, 2, 2], 1))
        results.append((mixed, cache.tensors[0]))
    assert_close(*results, dtype)
