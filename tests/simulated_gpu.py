"""A second GPU, simulated on the CPU. It fails on mixed devices, and counts the host's waits.

Its tensors are the CPU's, but their storages are marked, and they report the device cuda:1.
"""

import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.recording import Recorder

aten, Tensor = torch.ops.aten, torch.Tensor
DEVICE = torch.device("cuda:1")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_GENERATOR = torch.Generator


class UnplannedWait(AssertionError):
    pass


class MixedDevices(AssertionError):
    pass


class SimulatedGpu:
    def __init__(self, monkeypatch):
        self.on_device, self._in_flight = weakref.WeakSet(), weakref.WeakSet()
        self.is_strict, self.events_awaited, self._thread = False, 0, threading.local()
        self.recorder = Recorder(monkeypatch)
        stream = SimpleNamespace(record_event=partial(_Event, self))
        for name, value in {
            "device_count": lambda: 2,
            "set_device": self._set_device,
            "current_stream": lambda device: stream,
            "Event": lambda **_: _Event(self),
            "synchronize": lambda device=None: self.wait("synchronize"),
            "get_device_name": lambda device=None: "a simulated GPU",
            "mem_get_info": lambda device=None: (2**28, 2**28),
            "memory_reserved": lambda device=None: 0,
            "memory_allocated": lambda device=None: 0,
            "max_memory_allocated": lambda device=None: 1,
            "_lazy_init": lambda: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "Generator", _Generator)
        monkeypatch.setattr("eagle.backends.cuda.backend.CudaCapture", lambda device: self.recorder)
        monkeypatch.setattr("eagle.backends.choice.find_spec", lambda name: None)  # No Triton.
        # autograd's hooks see the real device of a saved tensor, but not of a recomputed one.
        monkeypatch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", Tensor.size)
        monkeypatch.setattr(  # This too reads the real device, in C++.
            "torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype",
            lambda lists: {(lists[0][0].device, None): (lists, None)},
        )
        run = threading.Thread.run

        def run_in_it(thread):
            with self.running():
                run(thread)

        monkeypatch.setattr(threading.Thread, "run", run_in_it)

    @contextmanager
    def running(self):
        with _Functions(self), _Operations(self):
            yield self

    @contextmanager
    def without_waits(self):
        """Only an event may be waited for."""
        self.is_strict = True
        try:
            yield
        finally:
            self.is_strict = False

    def holds(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self.on_device

    def put(self, result):
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self.on_device.add(each.untyped_storage())
        return result

    def wait(self, cause):
        if self.is_strict:
            raise UnplannedWait(cause)
        self._in_flight.clear()

    def await_event(self):
        self.events_awaited += 1
        self._in_flight.clear()

    def require_arrived(self, tensor):
        assert tensor.untyped_storage() not in self._in_flight, "a copy was read before its event"

    def require_current(self):
        assert getattr(self._thread, "current", 0) == 1, "this thread's current device is 0"

    def move(self, tensor, to_device, non_blocking):
        if not non_blocking:
            self.wait("a blocking copy")
        copy = tensor.clone()
        (self.on_device.add if to_device else self.on_device.discard)(copy.untyped_storage())
        if non_blocking and not to_device:
            self._in_flight.add(copy.untyped_storage())
        return copy

    def _set_device(self, device):
        self._thread.current = device if isinstance(device, int) else device.index


class _Generator(_GENERATOR):
    def __new__(cls, device="cpu"):
        return _GENERATOR("cpu")


class _Event:
    def __init__(self, gpu):
        self._gpu, self.time = gpu, time.perf_counter()

    def record(self, stream):
        self._gpu.require_current()

    def query(self):
        return True

    def synchronize(self):
        self._gpu.await_event()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


def _is_cuda(value):
    return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"


class _Functions(TorchFunctionMode):
    """It gives tensors their device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        first = args[0] if args else None
        if name == "__get__" and gpu.holds(first):
            own = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in own:
                return own[attribute]
        if name in ("to", "cpu", "cuda") and isinstance(first, Tensor):
            return self._to(name, first, args[1:], kwargs)
        if name in ("tolist", "numpy") and isinstance(first, Tensor):
            gpu.require_arrived(first)
            if gpu.holds(first):
                assert name == "tolist", "NumPy cannot read a GPU's tensor"
                gpu.wait(name)
        if name == "backward":  # Custom functions and recomputed layers must see this mode too.
            with self:
                run = torch.autograd.Variable._execution_engine.run_backward
                return run((first,), (torch.ones_like(first),), False, False, (), True, True)
        wanted = kwargs.get("device")
        is_from_host = name in ("tensor", "new_tensor", "as_tensor")
        if _is_cuda(wanted) or (name == "new_tensor" and wanted is None and gpu.holds(first)):
            if is_from_host:
                gpu.wait(f"{name} on the device")
            return gpu.put(func(*args, **kwargs | {"device": "cpu"}))
        result = func(*args, **kwargs)
        if wanted is not None and isinstance(result, Tensor) and result is not first:
            gpu.on_device.discard(result.untyped_storage())
        return result

    def _to(self, name, tensor, args, kwargs):
        gpu = self.gpu
        given = [*args, kwargs.get("device"), kwargs.get("dtype"), name if name != "to" else None]
        like = next((each for each in given if isinstance(each, Tensor)), None)
        place = next((each for each in given if isinstance(each, str | torch.device)), None)
        dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
        if str(place) == "meta":
            return tensor.to(*args, **kwargs)
        is_there = gpu.holds(tensor)
        goes_there = _is_cuda(place) if place else is_there if like is None else gpu.holds(like)
        dtype = like.dtype if like is not None else dtype or tensor.dtype
        result = tensor.to(dtype, copy=kwargs.get("copy", False))
        if goes_there == is_there:
            return result
        return gpu.move(result, goes_there, kwargs.get("non_blocking") or True in args[1:])


class _Operations(TorchDispatchMode):
    """It checks each operator's tensors, and puts its results on their device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        with torch._C.DisableTorchFunction():
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            is_there = [each.untyped_storage() in gpu.on_device for each in tensors]
            if not any(is_there):
                return operation(*args, **kwargs)
            apart = [
                t
                for t, there in zip(tensors, is_there, strict=True)
                if not there and t.dim() and t.numel()
            ]
            self._check(operation, args, apart, is_there[0])
            result = operation(*args, **kwargs)
            return result if operation is aten.copy_.default else gpu.put(result)

    def _check(self, operation, args, apart, first_is_there):
        gpu = self.gpu
        if operation is aten.copy_.default:
            if apart and not (len(args) > 2 and args[2]):
                gpu.wait("a blocking copy")
        elif operation in _INDEXING:
            indices = [each for each in args[1] if each is not None]
            if not first_is_there or any(all(each is not i for i in indices) for each in apart):
                self._mixed(operation)
            if apart or any(each.dtype == torch.bool for each in indices):
                gpu.wait(f"{operation} with a mask, or with indices from the host")
        elif apart:
            self._mixed(operation)
        elif _READS & set(operation.tags):
            gpu.wait(str(operation))

    def _mixed(self, operation):
        # autograd makes some zeros by itself, without knowing of the simulated device.
        if torch._C._current_graph_task_id() == -1:
            raise MixedDevices(str(operation))
