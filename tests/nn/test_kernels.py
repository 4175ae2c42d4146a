"""The fast CPU paths, against stock torch."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eagle.core._block import Block
from eagle.nn import _kernels, _linear
from eagle.nn._linear import FEW_TOKENS, frozen_linear
from tests import support


@pytest.mark.parametrize("kernel", ["fbgemm", "onednn", "plain"])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_each_kernel_computes_the_float32_product(kernel, tokens):
    if not _linear._works(kernel):
        pytest.skip(f"this build of torch has no {kernel}")
    weight, bias = torch.randn(37, 24).bfloat16().float(), torch.randn(37)
    inputs = torch.randn(2, 24, tokens).transpose(1, 2)
    layer = frozen_linear(weight, bias, [kernel])
    assert layer.kernel == kernel
    torch.testing.assert_close(layer(inputs), F.linear(inputs, weight, bias))


@pytest.mark.parametrize("scale", [None, 1e6, 1e-7], ids=["float32", "too large", "too small"])
def test_weights_that_float16_would_change_are_not_stored_in_it(scale):
    weight = torch.randn(16, 16)
    weight = (weight * scale).bfloat16().float() if scale else weight
    assert frozen_linear(weight, None, FEW_TOKENS).kernel != "fbgemm"


@pytest.mark.parametrize("fault", ["absent", "wrong"])
def test_a_kernel_that_fails_its_probe_is_passed_over(monkeypatch, fault):
    def broken(weight, bias):
        if fault == "absent":
            raise RuntimeError("no engine")
        return lambda inputs: F.linear(inputs, weight)

    monkeypatch.setattr(_linear, "_works", _linear._works.__wrapped__)
    monkeypatch.setattr(_linear, "_KERNELS", _linear._KERNELS | dict.fromkeys(FEW_TOKENS, broken))
    assert frozen_linear(torch.ones(4, 4), None, FEW_TOKENS).kernel == "plain"


def test_without_numba_the_stock_layers_run(monkeypatch, caplog, toy):
    expected = support.run(support.toy_engine(toy), [1, 2], 8).tokens
    monkeypatch.setitem(sys.modules, "eagle.nn._fused", None)
    models = support.load_models(support.TOY / "target")
    assert support.run(support.toy_engine(models, "dynamic"), [1, 2], 8).tokens == expected
    assert "without numba" in caplog.text


def test_the_fused_gate_is_accurate_over_float32s_whole_range():
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -100, 100, 1e30])])
    result = np.empty((1, len(gates)), np.float32)
    _kernels.gate(torch.cat([gates, torch.ones_like(gates)])[None].numpy(), result)
    np.testing.assert_allclose(result[0], F.silu(gates.double()), rtol=4e-7, atol=1e-37)


@pytest.mark.parametrize("lengths", [[1], [3, 17, 6], [90, 120]])
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("variant", support.VARIANTS)
def test_fused_layers_equal_their_definition(tiny, variant, tokens, lengths):
    model, rows = tiny(variant), len(lengths)
    text = torch.randint(258, (rows, max(lengths) + tokens))
    results = []
    for models in (model.models, support.load_models(model.folder, kernels="plain")):
        decoder = models.decoder
        cache = decoder.new_cache(rows, 128)
        decoder.prefill(text, lengths, cache)
        block = Block.causal(rows, tokens, decoder.device)
        results.append((decoder.verify(text[:, -tokens:], block, cache).features, cache.store))
    assert model.models.decoder.layers.fused is not None
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
