"""The base of the causal targets, whose weights may come from memory and may be updated."""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from eagle.errors import require
from eagle.models.decoder import LoadedDecoder
from eagle.models.description import Description
from eagle.models.files import TargetFiles
from eagle.models.placement import Placement
from eagle.models.stored import PromptOptions, StoredTarget
from eagle.models.updating import ExpectedWeights
from eagle.nn.architecture import Architecture
from eagle.nn.memory_checkpoint import MemoryCheckpoint


class CausalTarget(StoredTarget):
    """A causal language model. A subclass says how its layers are loaded and refilled."""

    def __init__(
        self,
        files: TargetFiles,
        description: Description | Architecture,
        prompt_options: PromptOptions,
    ) -> None:
        super().__init__(files, description, prompt_options)
        self._first_fingerprint: str | None = None  # This is set when the first update replaces it.
        self._updated_mtp_tensors: MemoryCheckpoint | None = None
        if files.weights_in_memory:
            # The type to compute in is not chosen yet. Loading checks the values against it.
            self._expected.check(files.weights_in_memory, torch.float64)

    def load(self, placement: Placement) -> LoadedDecoder:
        decoder = self._load(placement)
        weights = self.files.weights_in_memory
        if weights:
            weights.release(self._tensors_to_keep(weights, decoder))
        return decoder

    @property
    def ancestors(self) -> frozenset[str]:
        fingerprints = {self.fingerprint}
        if self._first_fingerprint:
            fingerprints.add(self._first_fingerprint)
        if self.files.origin:
            fingerprints.add(self.files.origin.fingerprint())
        return frozenset(fingerprints)

    @property
    def is_in_training(self) -> bool:
        return self.files.weights_in_memory is not None

    @property
    def updated_mtp_tensors(self) -> MemoryCheckpoint | None:
        return self._updated_mtp_tensors

    def check_update(
        self, weights: MemoryCheckpoint, decoder: LoadedDecoder, dtype: torch.dtype
    ) -> None:
        require(
            not (self.files.quantization or self.files.is_read_here),
            f"{self.name} is a quantized checkpoint, whose weights cannot be updated; load the "
            "unquantized model, with `quantize` if you like",
        )
        self._expected.check(weights, dtype)

    def write_update(self, weights: MemoryCheckpoint, decoder: LoadedDecoder) -> bool:
        if self._first_fingerprint is None:
            self._first_fingerprint = self.fingerprint
        self.files.use_weights(weights)
        # Dropping these cached properties makes their next use read the new hashes.
        vars(self).pop("fingerprint", None)
        vars(self).pop("identity", None)

        has_moved = self._refill(weights, decoder)
        mtp_names = self._expected.mtp_names_in(weights.shapes)
        if mtp_names:
            mtp_tensors = {name: weights.read(name) for name in mtp_names}
            self._updated_mtp_tensors = MemoryCheckpoint(mtp_tensors, weights.name)
        weights.release(self._tensors_to_keep(weights, decoder))
        return has_moved

    @cached_property
    def _expected(self) -> ExpectedWeights:
        return ExpectedWeights(self.files)

    @abstractmethod
    def _load(self, placement: Placement) -> LoadedDecoder:
        """Do the work of `Target.load`."""

    @abstractmethod
    def _refill(self, weights: MemoryCheckpoint, decoder: LoadedDecoder) -> bool:
        """Write `weights` into the decoder's layers. Return whether any moved to new memory."""

    def _tensors_to_keep(
        self, weights: MemoryCheckpoint, decoder: LoadedDecoder
    ) -> dict[str, Tensor]:
        """Return our own copies of the tensors that are still read after `weights` are released."""
        return {}
