"""The Triton kernels against their definitions. Without a GPU, Triton's interpreter runs them."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.backends.cuda.backend import CudaBackend, _checked_triton_tree_ops
from eagle.core.tree_mask import TreeMask
from eagle.core.tree_ops import PLAIN_TREE_OPS, best_children
from eagle.drafters.tree_trial import grow_trial_tree
from eagle.nn.cache import AttentionLayers, AttentionShape, CachedAttention
from eagle.nn.elementwise import PLAIN_OPS
from tests import support

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [pytest.mark.interpreted, pytest.mark.needs("triton")]
pytestmark += [] if INTERPRETED else [pytest.mark.cuda]
TYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)


@pytest.fixture
def kernels():
    return pytest.importorskip("eagle.backends.cuda.triton_ops")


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
        "cos_and_sin": (
            torch.randint(9999, (rows, tokens)).to(DEVICE),
            random(size).float(),
            1.2,
            dtype,
        ),
    }
    assert inputs.keys() == {*PLAIN_OPS._fields}
    for name, arguments in inputs.items():
        ours, theirs = (getattr(ops, name)(*arguments) for ops in (kernels.TRITON_OPS, PLAIN_OPS))
        assert_close(ours, theirs, dtype)


# Every shape runs in float16, because a GPU decodes in 16 bits.
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), *TYPES[1:]], ids=str
)
@pytest.mark.parametrize(
    ("group", "size", "window"), [(4, 128, None), (3, 24, None), (1, 16, 7), (2, 8, 90)]
)
@settings(max_examples=4 if INTERPRETED else 12)
@given(lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3), data=st.data())
def test_tree_attention_equals_dense_masked_attention(
    kernels, dtype, group, size, window, lengths, data
):
    rows, nodes = len(lengths), data.draw(st.sampled_from([1, 2, 9, 70]))
    parents = (torch.rand(rows, nodes) * torch.arange(nodes)).long().to(DEVICE)
    tree = TreeMask.of_tree(parents, nodes)
    level = tree.below(
        parents[:, -2:], int(tree.depths.max()) + 1
    )  # As in drafting, it has more slots than tokens.
    mask = data.draw(st.sampled_from([tree, level, TreeMask.causal(rows, nodes, DEVICE)]))
    sinks = torch.randn(2 * group, device=DEVICE, dtype=dtype) if window == 90 else None
    shape = AttentionLayers([AttentionShape(2, size, window, sinks)])
    like, tokens = torch.empty(0, device=DEVICE, dtype=dtype), mask.visible.shape[1]
    inputs = like.new_empty(rows, tokens, 2 * group + 4, size).normal_().transpose(1, 2)
    results = []
    for kind in (kernels.TritonAttention, CachedAttention):
        cache = support.random_cache(shape, lengths, like, kind)
        mixed = cache.attention(mask)(0, *inputs.split([2 * group, 2, 2], 1))
        results.append((mixed, cache.tensors[0]))
    assert_close(*results, dtype)


@settings(max_examples=10)
@given(st.sampled_from([3, 96, 4100, 9000]), st.integers(1, 3), st.sampled_from([0, 1, 3]))
def test_the_best_children_are_those_of_the_definition(size, count, axes):
    from eagle.backends.cuda.triton_trees import TRITON_TREE_OPS

    scores = torch.randn(2, 3, size, device=DEVICE) - 3
    scores[0, 0, 1:] = -torch.inf  # Any tokens may follow the first here, with a score of -inf.
    ids = torch.randint(10**5, scores.shape[-axes:], device=DEVICE) if axes else None
    ours, theirs = (
        TRITON_TREE_OPS.best_children(scores, ids, count),
        best_children(scores, ids, count),
    )
    assert torch.equal(ours[1], theirs[1])
    assert torch.equal(*(tokens[theirs[1].isfinite()] for tokens, _ in (ours, theirs)))
    tokens, overflowed = TRITON_TREE_OPS.best_children(scores * torch.nan, None, count)
    assert overflowed.isneginf().all()
    assert 0 <= tokens.min() <= tokens.max() < size


@pytest.mark.parametrize(
    "tree",
    [
        {"levels": 4, "nodes": 14, "width": 3},
        pytest.param({"tree": "chain"}, marks=pytest.mark.slow),
        pytest.param("pruned", marks=pytest.mark.slow),
    ],
)
def test_a_head_with_every_kernel_gives_the_rounds_of_the_definitions(toy, tiny, tree):
    models = support.load_models(tiny().folder, device=DEVICE.type, kernels="plain")
    wanted = support.run(
        support.make_engine(models, tiny().head_folder, tree, temperature=0.3), [5, 9], 5
    )
    models = support.load_models(tiny().folder, device=DEVICE.type, kernels="plain")
    backend = CudaBackend(models.hardware, triton=True, triton_attention=True)
    models.placement = replace(models.placement, backend=backend)
    engine = support.make_engine(models, tiny().head_folder, tree, temperature=0.3)
    assert models.decoder.kernel_names()[-2:] == ["triton", "triton attention"]
    assert engine.speculation.drafters["eagle"].tree_ops is not PLAIN_TREE_OPS
    assert support.counts(support.run(engine, [5, 9], 5)) == support.counts(wanted)


def test_tree_kernels_that_grow_another_tree_step_down(monkeypatch, caplog):
    from eagle.backends.cuda.kernels import trees

    assert _checked_triton_tree_ops(grow_trial_tree, DEVICE)[0] is not PLAIN_TREE_OPS
    below = trees.below
    monkeypatch.setattr(
        trees, "below", lambda d, v, parents, depth: below(d, v, 0 * parents, depth)
    )
    ops, step_downs = _checked_triton_tree_ops.__wrapped__(grow_trial_tree, DEVICE)
    assert ops is PLAIN_TREE_OPS
    assert [step.cause for step in step_downs] == ["they grow another tree"]
    assert "they grow another tree" in caplog.text


@pytest.mark.parametrize(
    "architectures", [[89], pytest.param([80, 90], marks=pytest.mark.slow)], ids=str
)
def test_every_kernel_compiles_within_the_shared_memory(architectures, request):
    """sm_89 has the least. The others, and further types and sizes, take minutes."""
    is_full = request.config.getoption("--slow")
    script = support.ROOT / "tests" / "nn" / "compile_kernels.py"
    assert support.start(script, int(is_full), *architectures, TRITON_INTERPRET="0").wait() == 0
