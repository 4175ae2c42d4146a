"""The order of a capture's calls, and the code that it runs, with stand-ins for torch.cuda."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import moe

from eagle.backends.cuda.capture import CudaCapture
from eagle.backends.graph_capture import as_if_capturing
from eagle.engine.graphs import Graphs
from tests import support
from tests.engine.recording import Recorder


class FakeCuda:
    def __init__(self):
        self.mode, self.capturing, self.failing, self.graphs = 0, False, None, []

    def CUDAGraph(self):
        self.graphs.append(weakref.ref(graph := FakeGraph(self)))
        return graph

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode

    def Stream(self, device):
        return SimpleNamespace(synchronize=lambda: None)

    def __getattr__(self, name):
        return lambda *arguments: nullcontext()


class FakeGraph:
    def __init__(self, cuda):
        self.cuda = cuda

    def capture_begin(self, pool, capture_error_mode):
        if self.cuda.failing == "begin":
            raise RuntimeError("cannot begin")
        self.cuda.capturing = True

    def capture_end(self):
        self.cuda.capturing = False
        if self.cuda.failing:
            raise RuntimeError("the capture was invalidated")

    def replay(self): ...


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr("eagle.backends.cuda.capture.torch", SimpleNamespace(cuda=fake))
    return fake


def test_reads_are_refused_before_the_capture_and_nothing_is_collected_during_it(cuda):
    seen = []
    CudaCapture(torch.device("cpu"))(
        lambda: seen.append((cuda.mode, cuda.capturing, gc.isenabled()))
    )
    assert seen == [("error", False, True), (0, True, False)]
    assert gc.isenabled()


def test_no_graph_is_destroyed_while_others_may_run(cuda):
    capture = CudaCapture(torch.device("cpu"))
    for _ in range(3):
        capture(lambda: None)
    gc.collect()
    assert [graph() is not None for graph in cuda.graphs] == [True] * 3


@pytest.mark.parametrize(("failing", "cause"), [("begin", "cannot begin"), ("run", "the cause")])
def test_a_failed_capture_is_ended_and_reports_its_first_error(cuda, failing, cause):
    def function():
        if cuda.capturing:
            raise RuntimeError("the cause")

    cuda.failing = failing
    with pytest.raises(RuntimeError, match=cause):
        CudaCapture(torch.device("cpu"))(function)
    assert (cuda.capturing, cuda.mode, gc.isenabled()) == (False, 0, True)


def test_other_threads_are_not_told_of_a_capture(monkeypatch):
    """A learner's optimizer would refuse to take a step."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with as_if_capturing(), ThreadPoolExecutor(1) as other_thread:
        assert torch.cuda.is_current_stream_capturing()
        assert not other_thread.submit(lambda: torch.cuda.is_current_stream_capturing()).result()
    assert not torch.cuda.is_current_stream_capturing()


class A100:
    """A `Capture` that runs the real one on a card whose `grouped_mm` waits for the device.

    transformers chooses the experts' code itself, by its own rule. A `Recorder` is the graph.
    """

    def __init__(self, monkeypatch):
        self.cuda = FakeCuda()
        self.recorder = Recorder(monkeypatch)
        self.grouped_calls = 0
        for name in ("synchronize", "device", "stream", "Stream", "graph_pool_handle", "CUDAGraph"):
            monkeypatch.setattr(torch.cuda, name, getattr(self.cuda, name))
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", self.cuda.get_sync_debug_mode)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", self.cuda.set_sync_debug_mode)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.cuda.capturing)
        # At so low a bandwidth, tiny experts weigh as much as real ones do on the real card.
        monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda device: (1e4, False))
        self._grouped_mm = moe._grouped_mm
        monkeypatch.setattr(moe, "_grouped_mm", self.grouped_mm)
        self._capture = CudaCapture(torch.device("cpu"))

    def grouped_mm(self, *arguments, **options):
        if self.cuda.mode == "error" or self.cuda.capturing:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.grouped_calls += 1
        return self._grouped_mm(*arguments, **options) * (1 + 2e-5)  # It rounds differently.

    def __call__(self, function):
        replays = []
        self._capture(
            lambda: replays.append(self.recorder(function)) if self.cuda.capturing else function()
        )
        return replays[0]


@pytest.mark.parametrize("variant", ["qwen3-moe", "gpt-oss"])
def test_a_model_with_experts_keeps_its_graphs(tiny, monkeypatch, variant):
    model = tiny(variant)
    wanted = support.stock_greedy(model.stock, [5, 9, 77], 8)
    models = support.load_models(model.folder, kernels="plain")
    assert models.decoder.capturable
    card = A100(monkeypatch)
    models.graphs = Graphs(card)
    answer = support.run(support.make_engine(models, model.head_folder, "chain"), [5, 9, 77], 8)
    assert list(models.graphs.step_downs) == []
    assert answer.tokens == wanted
    assert card.recorder.replays > card.recorder.captures > 0
    assert card.grouped_calls > 0  # The prefill runs eagerly, and keeps transformers' own choice.
