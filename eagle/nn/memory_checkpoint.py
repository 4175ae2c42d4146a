"""Tensors that a caller holds in memory, behind the interface of a `Checkpoint`.

The tensors are borrowed. Their owner is usually a trainer, whose next step changes them. So they
are read only during one load or one update, which then calls `release`.
"""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.errors import require, some_of
from eagle.nn.checkpoint import HASH_LENGTH, Checkpoint, fingerprint_of

# A `Change` takes a tensor's name and its value, and returns the value to use in its place.
Change = Callable[[str, Tensor], Tensor]
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class MemoryCheckpoint(Checkpoint):
    """Borrowed tensors by name, on any device. Call `inspect` before asking for a hash."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str) -> None:
        """Borrow `tensors`. Error messages call them `name`."""
        self.folder = Path(name)
        self.name = name
        self._tensors = dict(tensors)
        self._changes: dict[str, Change] = {}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._is_floating = {
            name: tensor.is_floating_point() and tensor.itemsize > 1
            for name, tensor in tensors.items()
        }
        self.type_names = {}
        self._files = dict.fromkeys(tensors, self.folder)
        self._stamps = {}  # No file can be rewritten.

        without_values = [name for name, tensor in tensors.items() if tensor.is_meta]
        require(not without_values, f"{name} holds no values for {some_of(without_values)}")

    def change(self, name: str, change: Change) -> None:
        """Apply `change` to a tensor whenever it is read. The owner's tensor stays as it is."""
        self._changes[name] = change

    def borrow(self, name: str) -> Tensor:
        """Return a tensor on its own device, without copying it. The caller must not change it."""
        require(
            name in self._tensors,
            f"this step reads all the target's weights, but those of {self.name} came from memory "
            "and were not kept; save the model, and load it from its folder",
        )
        with torch.inference_mode(False):  # A sharded tensor cannot be detached in that mode.
            tensor: Any = self._tensors[name].detach()
            if _is_sharded(tensor):
                tensor = tensor.full_tensor()  # Every rank gets here in the same order.
        return self._changes[name](name, tensor) if name in self._changes else tensor

    def read(self, name: str, rows: int | None = None) -> Tensor:
        return _first_rows(self.borrow(name), rows).to("cpu", copy=True)

    def are_tied(self, first: str, second: str) -> bool:
        """Say whether two names stand for the very same tensor."""
        return self._originals[first] == self._originals[second]

    def inspect(self, dtype: torch.dtype) -> None:
        """Hash the tensors, and refuse any with a value that is not finite in `dtype`.

        A hash of every byte would take longer than the whole update. So the digest covers each
        tensor's first row, and a checksum of each row and each column. It never equals the digest
        of a folder. The fingerprint does, if the weights are the same.
        """
        hasher = hashlib.sha256()
        first_rows = {}
        not_finite = []
        for name in sorted(self.shapes):
            if self._is_tied_copy(name):  # A saved model leaves such a copy out.
                continue
            tensor = self.borrow(name)
            if not _is_finite_in(dtype, tensor):
                not_finite.append(name)
            first_rows[name] = _first_rows(tensor, 1).to("cpu", copy=True)
            hasher.update(name.encode())
            hasher.update(first_rows[name].float().numpy().tobytes())
            hasher.update(_checksums(tensor).cpu().numpy().data)

        dtype_name = str(dtype).removeprefix("torch.")
        require(
            not not_finite,
            f"{self.name} holds values that are not finite in {dtype_name}: {some_of(not_finite)}",
        )
        self._fingerprint = fingerprint_of(first_rows.items())
        self._digest = hasher.hexdigest()[:HASH_LENGTH]

    def release(self, kept: Mapping[str, Tensor]) -> None:
        """Give the borrowed tensors back. From now on only `kept`, which are ours, can be read."""
        self._tensors = dict(kept)
        self._changes = {}

    @cached_property
    def _originals(self) -> dict[str, str]:
        """For each tensor, the first name under which it appears."""
        first_names: dict[Hashable, str] = {}
        return {
            name: name if name in self._changes else first_names.setdefault(_place_of(tensor), name)
            for name, tensor in self._tensors.items()
        }

    def _is_tied_copy(self, name: str) -> bool:
        return len(self.shapes[name]) == 2 and self._originals[name] != name


def _is_sharded(tensor: Tensor) -> bool:
    """Say whether this is a `DTensor`, of which FSDP gives each rank only a part."""
    return hasattr(tensor, "full_tensor")


def _place_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for two tensors only if they are the same numbers in memory."""
    if _is_sharded(tensor):
        return id(tensor)  # The address of one rank's part says nothing about the other parts.
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _first_rows(tensor: Tensor, rows: int | None) -> Tensor:
    return tensor[:rows] if tensor.dim() else tensor


def _is_finite_in(dtype: torch.dtype, tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    extremes = torch.stack(tensor.aminmax())
    return bool(extremes.to(dtype).isfinite().all())


def _checksums(tensor: Tensor) -> Tensor:
    """Add up the bits of each row and of each column as integers, which are never rounded."""
    integer_type = _INTEGER_OF_SIZE[tensor.itemsize]
    bits = torch.atleast_2d(tensor).contiguous().view(integer_type).flatten(0, -2)
    return torch.cat([bits.sum(axis, dtype=integer_type) for axis in (0, 1)])
