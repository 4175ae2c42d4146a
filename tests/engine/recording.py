"""A CUDA graph's rules on a CPU: operations are recorded once, and replayed without Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_FROM_THE_DEVICE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_METHODS = ("tolist", "numpy")  # they bypass the dispatcher


class Strict(TorchDispatchMode):
    """Rejects host reads, data-dependent shapes, and tensors that are made from the host's data."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # so that a composite's parts come back here
            parts = operation.decompose(*args, **kwargs)
        if parts is not NotImplemented:
            return parts
        by_numbers = operation is aten.index.Tensor and all(
            each is None or each.dtype != torch.bool for each in args[1]
        )
        reads = _FROM_THE_DEVICE & set(operation.tags) and not by_numbers
        if reads or operation is aten.lift_fresh.default:
            raise RuntimeError(f"{operation} cannot be captured")
        result = operation(*args, **kwargs)
        if not operation.is_view:
            self.operations.append((operation, args, kwargs, result))
        return result


class Recorder:
    """A `Capture`."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = self.reads = 0
        self._capturing = False
        for name in _HOST_METHODS:
            monkeypatch.setattr(torch.Tensor, name, self._guarded(getattr(torch.Tensor, name)))

    def __call__(self, function):
        self._capturing = True
        try:
            with Strict() as strict:
                function()
        finally:
            self._capturing = False
        self.captures += 1

        def replay():
            self.replays += 1
            for operation, args, kwargs, recorded in strict.operations:
                fresh = operation(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new, non_blocking=True)

        return replay

    def _guarded(self, method):
        def guarded(tensor, *args, **kwargs):
            if self._capturing:
                raise RuntimeError(f"{method.__name__} cannot be captured")
            self.reads += 1
            return method(tensor, *args, **kwargs)

        return guarded
