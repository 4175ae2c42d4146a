"""Quantized weights on a GPU's kernels. Without a GPU, Triton's interpreter runs them."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.backends.cuda.backend import CudaBackend
from eagle.backends.devices import hardware_of
from eagle.gpu_check import quantized, tiny_models
from eagle.models.hf.experts import PackedExperts
from eagle.nn.quantized.tensor import QuantizedTensor
from tests import support
from tests.quantized.matrices import CODE_TYPES, SCALE_DTYPES, random_matrix, weights_of

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [pytest.mark.interpreted, pytest.mark.needs("triton")]
pytestmark += [] if INTERPRETED else [pytest.mark.cuda]
TYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)


def new_backend():
    return CudaBackend(hardware_of(DEVICE), triton=True)


def assert_close(ours, exact):
    error = max(2e-5, 2 * torch.finfo(ours.dtype).eps)
    torch.testing.assert_close(ours.cpu().float(), exact, atol=error, rtol=error)


@pytest.mark.parametrize("code_type", CODE_TYPES)
@settings(max_examples=8)
@given(
    st.sampled_from(TYPES),
    st.sampled_from([1, 7, 70, 130]),
    st.sampled_from([(70, 1056), (3, 30), (64, 256)]),
    st.sampled_from([16, 32, 48, 128, 256, 2000]),
    SCALE_DTYPES,
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_a_layer_multiplies_by_its_dequantized_weights(
    code_type, dtype, tokens, shape, group_size, scale_dtype, switches
):
    has_bias, has_offsets, is_shuffled = switches
    matrix = random_matrix(code_type, shape, group_size, scale_dtype, has_offsets, is_shuffled)
    bias = torch.randn(shape[0]).to(dtype).float() * has_bias
    inputs = torch.randn(1, tokens, shape[1]).to(dtype)
    weight = QuantizedTensor(matrix).to(DEVICE, dtype)

    layer = new_backend().pack_linear(weight, bias.to(DEVICE) if has_bias else None, dtype, "none")
    assert layer.kernel == f"{code_type} as stored"
    exact = F.linear(inputs.float(), weights_of(matrix).to(dtype).float(), bias)
    assert_close(layer(inputs.to(DEVICE)), exact)


@pytest.mark.parametrize("code_type", CODE_TYPES)
@pytest.mark.parametrize(("tokens", "vectors"), [(1, 1), (40, 1), (40, 2)])
def test_experts_multiply_each_token_by_the_ones_that_it_chose(code_type, tokens, vectors):
    dtype = TYPES[-1]
    matrices = random_matrix(code_type, (5, 70, 160), 32)
    bias = torch.randn(5, 70).to(dtype)
    inputs = torch.randn(tokens, vectors, 160).to(dtype)
    chosen = torch.rand(tokens, 3).argsort(1)[:, :2] * 2  # Experts 1 and 3 are never chosen.
    projection = new_backend().pack_experts(
        QuantizedTensor(matrices).to(DEVICE, dtype),
        bias.to(DEVICE),
        "none",
        experts_per_token=2,
        has_input_per_expert=vectors == 2,
    )

    weights = weights_of(matrices).to(dtype).float()[chosen]
    exact = (weights @ inputs.float()[..., None])[..., 0] + bias[chosen]
    assert_close(projection(inputs.to(DEVICE), chosen.to(DEVICE)), exact)
    assert projection.distinct == len(chosen.unique())


def test_a_wrong_kernel_is_dropped_with_a_warning(monkeypatch, caplog):
    from eagle.backends.cuda.kernels import quantized as kernels

    multiply = kernels.multiply
    monkeypatch.setattr(kernels, "multiply", lambda *arguments: 1.01 * multiply(*arguments))
    backend = new_backend()
    matrix = random_matrix("int4", (64, 256), 32)
    layer = backend.pack_linear(QuantizedTensor(matrix).to(DEVICE), None, torch.float32, "none")
    assert layer.kernel == "plain"
    assert [step.without for step in backend.step_downs] == ["the kernels for quantized weights"]
    assert "take more memory" in caplog.text


@pytest.mark.parametrize("name", ["GPTQ", "experts in FP8"])
def test_a_target_stays_quantized_and_gives_transformers_ids(name):
    case = quantized.QUANTIZED_CASES[name]
    tiny_models.write_target(Path("target"), family=case.family, layers=1)
    quantized.quantize_target(Path("target"), case.format)
    models = support.load_models("target", device=DEVICE.type)
    if INTERPRETED:
        models.placement = replace(models.placement, backend=new_backend())

    engine = support.make_engine(models, None, {"drafter": "lookup", "tree": "chain"})
    reference = models.target.load_hf_model(torch.device("cpu"), torch.float32)
    prompt = [5, 9, 5, 9, 5]
    assert support.run(engine, prompt, 4).tokens == support.stock_greedy(reference, prompt, 4)
    assert case.format.kernel in models.decoder.kernel_names()
    assert not models.step_downs
    has_packed_experts = any(isinstance(m, PackedExperts) for m in models.decoder.model.modules())
    assert has_packed_experts == (case.family == "experts")
