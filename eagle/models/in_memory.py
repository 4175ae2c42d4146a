"""Use a transformers model that the caller has already loaded as the target."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from eagle.errors import EagleError
from eagle.models.decoder import LoadedDecoder
from eagle.models.hf.architecture import describe
from eagle.models.hf.probe import probed_decoder
from eagle.models.opening import open_target
from eagle.models.placement import Placement
from eagle.models.target import Target
from eagle.options import TargetOptions
from eagle.text.chat import Chat


class InMemoryTarget(Target):
    """A model object, which is run as it is, without packing or copying its weights.

    The tokenizer and the fingerprint come from the folder that the model was loaded from, if any.
    """

    is_probed = True  # Only a test of the loaded model shows whether it can verify trees or chains.

    def __init__(self, model: Any) -> None:
        name = model.name_or_path if model.name_or_path else type(model).__name__
        super().__init__(name, describe(model, name))
        self._model = model

    def load(self, placement: Placement) -> LoadedDecoder:
        return probed_decoder(self._model, self.context_length, self.name)

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        return self._model

    @property
    def folder(self) -> Path:
        return self._on_disk.folder if self._on_disk else Path(self.name)

    @property
    def weights_folder(self) -> Path | None:
        return self._on_disk.weights_folder if self._on_disk else None

    @property
    def has_tokenizer(self) -> bool:
        return self._on_disk is not None and self._on_disk.has_tokenizer

    @cached_property
    def chat(self) -> Chat:
        assert self._on_disk
        return self._on_disk.chat

    @cached_property
    def fingerprint(self) -> str:
        return self._on_disk.fingerprint if self._on_disk else ""

    @property
    def identity(self) -> dict[str, str]:
        return {}  # There are no hashes, because the caller may have changed the weights.

    @property
    def generation_config(self) -> dict[str, Any]:
        return {}  # The caller's `generate` has already turned the settings into processors.

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset()  # The caller's stopping criteria already check for EOS.

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        return frozenset()

    @property
    def stored_dtype(self) -> torch.dtype:
        return self._model.dtype

    @cached_property
    def _on_disk(self) -> Target | None:
        """The target in the folder that the model was loaded from, if that can be opened."""
        if not self._model.name_or_path:
            return None
        try:
            return open_target(TargetOptions(self.name, backend="transformers"))
        except EagleError:
            return None
