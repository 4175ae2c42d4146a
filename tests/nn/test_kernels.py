"""The fast CPU paths, against stock torch."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from eagle.backends.cpu import linear
from eagle.backends.cpu.kernels.compiler import FEATURES, compiled
from eagle.backends.cpu.kernels.matmul import Panels
from eagle.backends.cpu.linear import CPU_KERNELS, frozen_linear, rounded_linear
from eagle.backends.devices import hardware_of
from eagle.backends.reference.backend import ReferenceBackend
from eagle.core.tree_mask import TreeMask
from eagle.model.ea_model import EaModel
from tests import support
from tests.support import TOY

STORED = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


@pytest.mark.parametrize("kernel", [*CPU_KERNELS, "plain"])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_each_kernel_computes_the_float32_product(kernel, tokens):
    if kernel != "plain" and not linear._works(kernel):
        pytest.skip(f"this build of torch has no {kernel}")
    weight, bias = torch.randn(37, 24).bfloat16().float(), torch.randn(37)
    inputs = torch.randn(2, 24, tokens).transpose(1, 2)
    layer = frozen_linear(weight, bias, [] if kernel == "plain" else [kernel])
    assert layer.kernel == kernel
    torch.testing.assert_close(layer(inputs), F.linear(inputs, weight, bias))


@pytest.mark.parametrize("scale", [None, 1e6, 1e-7], ids=["float32", "too large", "too small"])
def test_weights_that_float16_would_change_are_not_stored_in_it(scale):
    weight = torch.randn(16, 16)
    weight = (weight * scale).bfloat16().float() if scale else weight
    assert frozen_linear(weight, None, ["fbgemm"]).kernel == "plain"
    assert torch.equal(frozen_linear(weight, None, ["panels"])(torch.eye(16)), weight.T)


@given(st.integers(0, 110), st.integers(1, 70), st.integers(1, 70), st.sampled_from(STORED))
def test_panels_of_any_size_and_type_give_the_product(tokens, inputs, outputs, dtype):
    weight, bias = (torch.randn(outputs, inputs) * 30).to(dtype), torch.randn(outputs)
    values = torch.randn(tokens, inputs)
    wanted = F.linear(values, weight.float(), bias)
    torch.testing.assert_close(Panels(weight, bias)(values), wanted, atol=1e-3, rtol=1e-5)


def test_the_compiled_kernels_use_torchs_count_of_threads():
    layer = frozen_linear(torch.ones(4, 4), None, ["panels"])
    for count in (1, 2):
        torch.set_num_threads(count)
        layer(torch.ones(1, 4))
        assert torch.get_num_threads() == count
    assert numba.get_num_threads() == min(2, numba.config.NUMBA_NUM_THREADS)


@pytest.mark.parametrize("fault", ["absent", "wrong"])
def test_a_kernel_that_fails_its_probe_is_passed_over(monkeypatch, fault):
    def broken(weight, bias):
        if fault == "absent":
            raise RuntimeError("no engine")
        return lambda inputs: F.linear(inputs, weight)

    monkeypatch.setattr(linear, "_works", linear._works.__wrapped__)
    monkeypatch.setattr(linear, "_KERNELS", linear._KERNELS | dict.fromkeys(CPU_KERNELS, broken))
    assert frozen_linear(torch.ones(4, 4), None, CPU_KERNELS).kernel == "plain"


def test_without_numba_the_stock_layers_run(monkeypatch, caplog, toy):
    expected = support.run(support.toy_engine(toy), [1, 2], 8).tokens
    monkeypatch.setattr(linear, "_works", linear._works.__wrapped__)
    for module in ("backends.cpu.tracing.forward", "backends.cpu.kernels.matmul"):
        monkeypatch.setitem(sys.modules, f"eagle.{module}", None)
    models = support.load_models(support.TOY / "target")
    assert support.run(support.toy_engine(models, "dynamic"), [1, 2], 8).tokens == expected
    assert "without the compiled kernels: numba does not work here" in caplog.text
    assert [step.without for step in models.step_downs] == ["the compiled kernels"]


@pytest.mark.parametrize("lengths", [[1], [3, 17, 6], [90, 120]])
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("variant", support.VARIANTS)
def test_fused_layers_equal_their_definition(tiny, variant, tokens, lengths):
    model, rows = tiny(variant), len(lengths)
    text = torch.randint(258, (rows, max(lengths) + tokens))
    results = []
    for models in (model.models, support.load_models(model.folder, kernels="plain")):
        decoder = models.decoder
        cache = decoder.new_cache(rows)
        support.prefill(decoder, text, lengths, cache)
        block = TreeMask.causal(rows, tokens, decoder.device)
        features = support.verify(decoder, text[:, -tokens:], block, cache).features
        results.append((features, cache.tensors[0][cache.table(max(lengths) + tokens)]))
    assert model.models.decoder.fused is not None
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_drafters_rounded_weights_keep_each_rows_scale():
    weight, inputs = torch.randn(40, 64) * torch.logspace(-3, 3, 40)[:, None], torch.randn(50, 64)
    rounded, exact = rounded_linear(weight)(inputs), F.linear(inputs, weight)
    errors = (rounded - exact).norm(dim=0) / exact.norm(dim=0)
    assert 1e-3 < errors.min() < errors.max() < 0.015
    reference = ReferenceBackend(hardware_of(weight.device))
    assert torch.equal(reference.pack_rounded(weight)(inputs), exact)


def test_one_model_serves_several_threads():
    model = EaModel.from_pretrained(base_model_path=TOY / "target", ea_model_path=TOY / "eagle1")
    prompts = [torch.randint(96, (1, length)) for length in (3, 90, 7, 40) * 3]
    expected = [model.naivegenerate(prompt, max_new_tokens=40).tolist() for prompt in prompts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            found = pool.map(lambda each: model.eagenerate(each, max_new_tokens=40), prompts)
            assert [each.tolist() for each in found] == expected
    finally:
        sys.setswitchinterval(interval)


HARD_CASES = """
import os, signal, torch
from concurrent.futures import ThreadPoolExecutor
from eagle.backends.cpu.kernels.matmul import Panels
weight, inputs = torch.randn(999, 256).half(), torch.randn(9, 256)
product = Panels(weight, None)
# Only this thread calls MKL. A thread that has called it takes a lock as it exits, and a child that
# is forked at that moment would wait for the lock forever.
expected = inputs @ weight.float().T

def check(_=None):
    torch.testing.assert_close(product(inputs), expected, atol=1e-3, rtol=0)

check()
list(ThreadPoolExecutor(4).map(check, range(200)))
if os.fork() == 0:
    signal.alarm(60)
    assert torch.get_num_threads() == 2
    check()
    os._exit(0)
status = os.waitstatus_to_exitcode(os.wait()[1])
assert status == 0, f"the child ended with status {status}"
"""


@pytest.mark.slow
def test_the_kernels_work_in_threads_after_a_fork_and_without_f16c():
    old_cpu = (
        {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"} if "sse2" in FEATURES else {}
    )
    for more in ({}, {"NUMBA_THREADING_LAYER": "workqueue", **old_cpu}):
        assert support.start("-c", HARD_CASES, OMP_NUM_THREADS="2", **more).wait(200) == 0


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_of_kernels_is_named_and_rebuilt(monkeypatch, caplog, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "kernels")
    compiled(numba.njit, "int64(int64)", successor)
    (file,) = Path("kernels").rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:60])
    assert compiled(numba.njit, "int64(int64)", successor)(1) == 2
    assert "is damaged, and is being rebuilt" in caplog.text


def successor(number):
    return number + 1


def test_tokens_that_do_not_match_the_caches_rows_are_an_error(toy):
    with pytest.raises(IndexError, match="different sizes"):
        support.prefill(
            toy.decoder, torch.ones(2, 5, dtype=torch.long), [5, 5], toy.decoder.new_cache(1)
        )
