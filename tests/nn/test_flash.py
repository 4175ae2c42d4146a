"""The flash-attn path, with torch's CPU flash kernel behind that package's interface."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle import EagleError
from eagle.backends.cuda.backend import CudaBackend
from eagle.backends.cuda.flash import (
    FlashAttention,
    load_flash,
)
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.nn.cache import AttentionLayers, AttentionShape, CachedAttention
from tests import support

CPU = torch.device("cpu")


# The arguments that we pass, the layouts and the checks are those of flash-attn 2.8.3's
# flash_attn_interface.py and flash_api.cpp. Any other argument is an error here.
def with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    causal=False,
    window_size=(-1, -1),
    return_softmax_lse=False,
):
    """q [batch, seqlen, heads, dim] and caches [batch, slots, kv_heads, dim]."""
    assert k_cache.stride(-1) == v_cache.stride(-1) == 1
    assert (cache_seqlens.dtype, cache_seqlens.shape) == (torch.int32, (len(q),))
    assert cache_seqlens.is_contiguous()
    assert q.shape[-1] <= 256
    assert cache_seqlens.max() <= k_cache.shape[1]
    out = torch.zeros_like(q)
    lse = torch.full((len(q), q.shape[2], q.shape[1]), torch.inf)  # as it leaves an empty row
    for row, length in enumerate(cache_seqlens.tolist()):
        if length:
            parts = (q[row], k_cache[row, :length], v_cache[row, :length])
            seen = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
            if window_size[0] >= 0:
                assert causal
                seen = seen.triu(length - q.shape[1] - window_size[0])
            mixed, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(each.transpose(0, 1)[None] for each in parts),
                attn_mask=torch.where(seen, 0.0, -torch.inf).to(q.dtype) if causal else None,
            )
            out[row], lse[row] = mixed[0].transpose(0, 1), sums[0]
    return (out, lse) if return_softmax_lse else out


@pytest.fixture
def flash(monkeypatch):
    module = SimpleNamespace(__version__="2.8.3.post2", flash_attn_with_kvcache=with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    return module


def load(model, **paths):
    """As on a GPU, which alone would ask for these."""
    models = support.load_models(model.folder, kernels="plain")
    models.placement = replace(models.placement, backend=CudaBackend(models.hardware, **paths))
    return models


@given(st.lists(st.integers(0, 20), min_size=1, max_size=3), st.sampled_from([1, 2, 4]), st.data())
def test_the_merge_equals_dense_masked_attention(flash, lengths, kv_heads, data):
    rows, nodes = len(lengths), data.draw(st.integers(1, 9))
    parents = [[data.draw(st.integers(0, max(n - 1, 0))) for n in range(nodes)] for _ in lengths]
    parents = torch.tensor(parents)
    tree = Tree.build(parents, parents, parents >= 0, nodes).mask()
    level = tree.below(parents[:, :2], nodes)  # as in drafting: more slots than tokens
    block = data.draw(st.sampled_from([tree, level, TreeMask.causal(rows, nodes, CPU)]))
    window = data.draw(st.sampled_from([None, 1, 4]))
    sinks = data.draw(st.sampled_from([None, torch.tensor([-2.0, 0, 1, 3])]))
    size = data.draw(st.sampled_from([8, 8, 264]))  # flash-attn has no kernel for the last.
    layers = AttentionLayers([AttentionShape(kv_heads, size, window, sinks)])
    cache = support.random_cache(layers, lengths, torch.empty(0), CachedAttention)
    tokens = block.visible.shape[1]
    inputs = torch.randn(rows, 4 + 2 * kv_heads, tokens, size).split([4, kv_heads, kv_heads], 1)
    merged, dense = (kind(cache, block)(0, *inputs) for kind in (FlashAttention, CachedAttention))
    torch.testing.assert_close(merged, dense)


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
def test_decoding_through_it_gives_stock_generates_ids(flash, tiny, variant):
    model = tiny(variant)
    models = load(model, flash=True)
    engine = support.make_engine(models, model.head_folder, "dynamic")
    wanted = support.stock_greedy(model.stock, [5, 9, 77], 20)
    scripted = support.scripted(engine, [[5, 9, 77, *wanted]], rank=support.mixed_ranks)
    assert [support.run(each, [5, 9, 77], 20).tokens for each in (engine, scripted)] == [wanted] * 2
    assert "flash" in models.decoder.kernel_names()


@pytest.mark.needs("triton")
@pytest.mark.interpreted
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off beside a GPU")
@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_beside_tritons_attention_it_serves_the_prefill(flash, monkeypatch, variant):
    """Every layer of this Mistral has a sliding window."""
    model = support.TinyModel(Path(), variant, max_position_embeddings=256, num_hidden_layers=1)
    models = load(model, flash=True, triton_attention=True)
    assert models.decoder.kernel_names()[-2:] == ["flash", "triton attention"]
    prompt = torch.randint(256, (150,)).tolist()
    wanted = support.stock_greedy(model.stock, prompt, 2)
    tokens_of_calls = []

    def counted(q, *caches, **options):
        tokens_of_calls.append(q.shape[1])
        return with_kvcache(q, *caches, **options)

    flash.flash_attn_with_kvcache = counted
    monkeypatch.delattr(CachedAttention, "attend")  # This is torch's attention under a dense mask.
    assert support.run(support.make_engine(models, None), prompt, 2).tokens == wanted
    assert tokens_of_calls == [150]


def test_a_rounding_that_changes_a_tokens_experts_does_not_turn_it_off(flash):
    """Every router's scores nearly tie here, as some token's do in any deep model."""
    model = support.TinyModel(Path(), "qwen3-moe", norm_topk_prob=True)
    for layer in model.stock.model.layers:
        router = layer.mlp.gate.weight.data
        router.copy_(router[0] + 0.01 * router)
        layer.mlp.experts.down_proj.data *= 5
    model.stock.save_pretrained("tied")
    models = support.load_models("tied", kernels="plain", dtype="bfloat16")
    models.placement = replace(models.placement, backend=CudaBackend(models.hardware, flash=True))
    assert "flash" in models.decoder.fast_paths


def test_it_is_not_recorded_for_a_model_whose_heads_are_too_wide_for_it(flash):
    models = load(support.TinyModel(Path(), "qwen3", head_dim=264), flash=True)
    assert "flash" not in models.decoder.kernel_names()


@pytest.mark.parametrize("fault", ["away from the reference's", "no kernel image"])
def test_a_faulty_kernel_steps_down_and_says_so(flash, tiny, caplog, fault):
    def faulty(q, k_cache, v_cache, **options):
        if fault == "no kernel image":
            raise RuntimeError(fault)
        return with_kvcache(q, v_cache, k_cache, **options)

    flash.flash_attn_with_kvcache = faulty
    models = load(tiny(), flash=True)
    assert "flash" not in models.decoder.kernel_names()
    assert [step.without for step in models.decoder.step_downs] == ["flash-attn"]
    assert "without flash-attn" in caplog.text
    assert fault in caplog.text


@pytest.mark.parametrize("module", [{}, {"__version__": "2.5.9", "flash_attn_with_kvcache": 0}])
def test_another_package_of_that_name_is_refused(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(**module))
    with pytest.raises(EagleError, match=r"needs flash-attn 2\.7"):
        load_flash()


def test_asking_for_it_on_a_cpu_is_refused(capsys):
    flags = ["generate", *support.TOY_FLAGS, "--attention", "flash", "t1"]
    assert "--attention flash needs one GPU" in support.refusal(capsys, *flags)
