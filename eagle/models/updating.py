"""Check new weights for a loaded target, before any of them is written.

A trainer that has diverged, or that sends only a part of its model, must not spoil the weights in
use. So every name, shape and value is checked first, and `refill.py` writes only what has passed.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch

from eagle.errors import require, some_of
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import empty_model
from eagle.models.hf.loading import is_mtp_tensor, is_needless
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.memory_checkpoint import MemoryCheckpoint
from eagle.nn.weights import Shapes, shape_faults


class ExpectedWeights:
    """The tensors that an update of one target must have, as transformers' model names them."""

    def __init__(self, files: TargetFiles) -> None:
        self._files = files
        self.blueprint: Any = empty_model(files)
        """transformers' model of the target, without weights."""
        tensors = self.blueprint.state_dict(keep_vars=True)
        self.shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._floating_names = {name for name in tensors if tensors[name].is_floating_point()}

        first_names: dict[int, str] = {}
        self.tied_to: dict[str, str] = {}
        """For each tied tensor, such as an output layer, the name of the tensor that it shares."""
        for name, tensor in tensors.items():
            first_name = first_names.setdefault(id(tensor), name)
            if first_name != name:
                self.tied_to[name] = first_name

    def check(self, weights: MemoryCheckpoint, dtype: torch.dtype) -> None:
        """Refuse `weights` unless they are complete, have the right shapes and are finite."""
        expected = {
            name: shape
            for name, shape in self.shapes.items()
            if name in weights.shapes or name not in self.tied_to
        }
        # An MTP head is no part of transformers' model, so an update may leave all of it out.
        if self.mtp_names_in(weights.shapes):
            expected |= self._mtp_shapes
        given = {
            name: shape
            for name, shape in weights.shapes.items()
            if name in expected or not is_needless(name, self.blueprint)
        }
        faults = shape_faults(expected, given)
        require(not faults, f"{weights.name} does not fit {self._files.name}; {faults}")

        quantized = [
            name for name in self._floating_names & given.keys() if not weights.is_floating(name)
        ]
        require(not quantized, f"{weights.name} holds quantized tensors: {some_of(quantized)}")
        weights.inspect(dtype)

    def stored_name(self, name: str, weights: Checkpoint) -> str:
        """Return the name under which `weights` hold a tensor. A tied one may be left out."""
        return name if name in weights.shapes else self.tied_to[name]

    def mtp_names_in(self, names: Collection[str]) -> list[str]:
        """Return those of `names` that belong to the MTP head in the target's checkpoint."""
        return [
            name
            for name in names
            if name not in self.shapes and is_mtp_tensor(name, self.blueprint)
        ]

    @cached_property
    def _mtp_shapes(self) -> Shapes:
        folder = self._files.weights_folder
        shapes = Checkpoint(folder).shapes if folder else {}
        return {name: shapes[name] for name in self.mtp_names_in(shapes)}
