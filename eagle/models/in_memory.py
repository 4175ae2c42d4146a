"""Use a model that the caller has already loaded as the target."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from eagle.errors import EagleError
from eagle.models.hf.architecture import describe
from eagle.models.hf.probe import probed_decoder
from eagle.models.opening import open_target
from eagle.models.target import AnyDecoder, Target
from eagle.nn.weights import Placement
from eagle.options import TargetOptions
from eagle.text.chat import Chat


class InMemoryTarget(Target):
    """The tokenizer and the fingerprint come from the model's folder, if it has one."""

    is_probed = True

    def __init__(self, model: Any) -> None:
        name = model.name_or_path or type(model).__name__
        super().__init__(name, describe(model, name))
        self._model = model

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        return self._model

    @property
    def folder(self) -> Path:
        return self._stored.folder if self._stored else Path(self.name)

    @property
    def weights_folder(self) -> Path | None:
        return self._stored.weights_folder if self._stored else None

    @property
    def identity(self) -> dict[str, str]:
        return {}  # The caller may have changed the weights since they were read.

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset()  # The caller's stopping criteria already check for EOS.

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        return frozenset()

    @cached_property
    def chat(self) -> Chat:
        assert self._stored
        return self._stored.chat

    @cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint if self._stored else ""

    @property
    def generation_config(self) -> dict[str, Any]:
        return {}  # The caller's `generate` has already turned it into processors.

    @property
    def has_tokenizer(self) -> bool:
        return self._stored is not None and self._stored.has_tokenizer

    @property
    def stored_dtype(self) -> torch.dtype:
        return self._model.dtype

    def load(self, placement: Placement) -> AnyDecoder:
        return probed_decoder(self._model, self.shape.rope.positions, self.name)

    @cached_property
    def _stored(self) -> Target | None:
        try:
            options = TargetOptions(self.name, backend="transformers")
            return open_target(options) if self._model.name_or_path else None
        except EagleError:
            return None
