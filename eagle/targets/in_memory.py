"""Use a model that the caller has already loaded as the target."""

from functools import cached_property
from typing import Any

import torch

from eagle.errors import EagleError
from eagle.nn.weights import Placement
from eagle.targets.chat import Chat
from eagle.targets.hf.architecture import describe
from eagle.targets.hf.probe import probed_decoder
from eagle.targets.target import AnyDecoder, Target


class InMemoryTarget(Target):
    """The tokenizer and the fingerprint come from the model's folder, if it has one."""

    def __init__(self, model: Any) -> None:
        self._model, self.backend = model, "transformers"
        self.name = model.name_or_path or type(model).__name__
        self.shape = describe(model, self.name)
        self.eos_token_ids = frozenset()  # The caller's stopping criteria already check for EOS.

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
            return Target(self.name, backend="transformers") if self._model.name_or_path else None
        except EagleError:
            return None
