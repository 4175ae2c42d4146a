"""What protects a user whose device is not the one that the tests run on."""

import json
import os
import sys
import threading
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from eagle import EagleError
from eagle.backends.reference import compiling
from eagle.backends.reference.backend import ReferenceBackend
from eagle.core.tree import Tree
from eagle.gpu_check import parts, timing, training_speed
from eagle.gpu_check import run as _run
from tests import support
from tests.support import TOY, TOY_FLAGS, make_request, refusal


@pytest.mark.parametrize("tree", ["static", "dynamic", "auto"])
def test_a_round_makes_no_tensor_on_the_default_device(toy, tree):
    """With the models on the CPU and meta as the default, a stray tensor is on another device."""
    engine = support.make_engine(toy, TOY / "eagle3", tree, temperature=0.8, top_p=0.9)
    requests = [make_request([9, 88, 8], 12), make_request([5], 4)]
    wanted = [each.tokens for each in engine.generate(requests)]
    with torch.device("meta"):
        assert [each.tokens for each in engine.generate(requests)] == wanted


def test_a_wrong_fused_layer_steps_down_and_says_so(monkeypatch, caplog, toy):
    wanted = support.run(support.toy_engine(toy), [9], 8).tokens
    monkeypatch.setattr(
        "eagle.backends.cpu.tracing.forward.run_over", lambda _, hidden, cached: hidden
    )
    models = support.load_models(TOY / "target")
    assert support.run(support.toy_engine(models), [9], 8).tokens == wanted
    assert "without fused layers: its logits are" in caplog.text


@pytest.mark.parametrize("works", [True, False])
def test_compiled_operations_give_the_same_tokens_or_step_down(monkeypatch, caplog, toy, works):
    def backend(graph, inputs):  # inductor takes a minute on a CPU; the GPU check runs it
        assert works, "no compiler"
        compiled.append(graph)
        return graph.forward

    compiled = []
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(compiling, "compiled_ops", compiling.compiled_ops.__wrapped__)
    models = support.load_models(TOY / "target", kernels="plain")
    compiling_backend = ReferenceBackend(models.hardware, torch_compile=True)
    models.placement = replace(models.placement, backend=compiling_backend)
    ours, plain = support.toy_engine(models, "chain"), support.toy_engine(toy)
    at_load = len(compiled)
    assert support.run(ours, [9, 88], 8).tokens == support.run(plain, [9, 88], 8).tokens
    ours.generate([make_request([9] * length, length) for length in (1, 2, 8, 32)])
    assert len(compiled) == at_load  # No round waits for the compiler.
    assert ("compiled" in models.decoder.kernel_names()) == works
    assert ("without torch.compile" in caplog.text) != works


@pytest.mark.parametrize("tree", ["plain", "chain"])
@pytest.mark.parametrize("rounds", [0, 1])
def test_an_overflow_in_float16_is_an_error_and_not_a_token(tree, rounds):
    models = support.load_models(TOY / "target", dtype="float16")
    stream = support.toy_engine(models, tree).stream([make_request([9, 88, 8], 20)])
    for _ in range(rounds):
        next(stream)
    models.decoder.model.norm.weight.data.fill_(60000)
    with pytest.raises(EagleError, match=r"overflowed.*--dtype bfloat16"):
        next(stream)


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("eagle.models.fast_target.load_frozen", "--device-map auto"),
        ("eagle.models.tuned_decoder.TunedDecoder.new_cache", "--max-new-tokens"),
    ],
)
def test_running_out_of_memory_names_what_to_lower(monkeypatch, capsys, where, advice):
    def greedy(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB.\nSee the docs")

    monkeypatch.setattr(where, greedy)
    message = refusal(capsys, "generate", *TOY_FLAGS, "--kernels", "plain", "t1")
    assert advice in message
    assert message.endswith("Tried to allocate 9 GiB.)")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_without_a_gpu_is_an_error(capfd):
    script = "import sys; import eagle.__main__ as m;"
    script += "sys.exit(m._main(['check', '--device', 'cuda']))"
    assert support.start("-c", script).wait(100) == 2
    assert "finds 0 GPUs" in capfd.readouterr().err
    assert not list(Path().glob("*.json"))


def check_on_the_cpu(monkeypatch, *names):
    monkeypatch.setattr(_run, "START_METHOD", "fork")  # A part then sees what the test has changed.
    passed = _run.run_gpu_check("cpu", Path("report.json"), names)
    return passed, json.loads(Path("report.json").read_text())["checks"]


def test_the_gpu_check_lists_what_passed_failed_and_was_skipped(monkeypatch):
    """On the CPU, at a small shape. In one case, a wrong mask is planted."""
    names = ["eager, batched", "graphs, sampled", "graphs, flash-attn", "graphs, static tree"]
    monkeypatch.setattr(parts, "CASES", {name: parts.CASES[name] for name in names})
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.setattr(parts, "TRAINING_STEPS", 40)
    monkeypatch.setattr(parts, "TIMED_ROWS", [2])
    small = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 7}
    sizes = {"PROMPT_TOKENS": 8, "STEPS": 2, "REPEATS": 1, "LLAMA_8B": timing.LLAMA_8B | small}
    for name, value in sizes.items():
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setattr(training_speed, "LENGTHS", (9, 5))
    monkeypatch.setattr(training_speed, "PEAK_MATRIX_SIZE", 32)
    block = Tree.mask
    monkeypatch.setattr(  # EAGLE-1's static tree alone has 26 nodes: there, siblings see each other
        Tree,
        "mask",
        lambda t: block(replace(t, ancestors=t.ancestors | (t.tokens.shape[1] == 26))),
    )
    passed, checks = check_on_the_cpu(monkeypatch, "lossless", "server", "speed", "training-speed")
    statuses = [*["passed"] * 3, "skipped", "failed", "skipped", *["passed"] * 5]
    assert (passed, [each["status"] for each in checks]) == (False, statuses), checks
    assert "tokens are wrong" in checks[4]["reason"]
    assert checks[5]["reason"] == "it needs fastapi"
    assert checks[6]["block_round_in_plain_steps"] > 0 < checks[9]["tokens_per_second"]
    assert all(checks[n]["kernels"][0]["ms"] > 0 for n in (7, 8, 10))
    with pytest.raises(EagleError, match="exists"):
        _run.run_gpu_check("cpu", Path("report.json"))


def test_a_part_that_stalls_or_dies_costs_only_itself(monkeypatch):
    """The check's clock stands still, until the stalling check begins and uses up its time."""
    now = [0.0]
    receive = Connection.recv

    def receive_and_tick(pipe):
        message = receive(pipe)
        if message == "stalls":
            now[0] += _run.PART_SECONDS
        return message

    def part(name, last):
        return lambda device, work: iter([parts.Check("first", dict), parts.Check(name, last)])

    endings = {"stalls": threading.Event().wait, "dies": lambda: os._exit(1), "ends": dict}
    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
    monkeypatch.setattr(_run, "PARTS", {name: part(name, last) for name, last in endings.items()})
    monkeypatch.setattr(_run, "time", clock)
    monkeypatch.setattr(Connection, "recv", receive_and_tick)
    _, checks = check_on_the_cpu(monkeypatch)
    reasons = [None, "it had not ended after 470 s", None, "its process died", None, None]
    assert [each.get("reason") for each in checks] == reasons


@pytest.mark.slow
def test_the_other_parts_of_the_gpu_check_pass_on_a_cpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert _run.run_gpu_check("cpu", Path("report.json"), ["families", "server", "deepspeed"])
    assert {each["status"] for each in json.loads(Path("report.json").read_text())["checks"]} == {
        "passed"
    }
